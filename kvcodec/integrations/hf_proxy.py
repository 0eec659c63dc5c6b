"""Lets a wrapper stand where its model does, and lets the model's `generate` be the wrapper's."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from kvcodec.integrations.hf_calls import base_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The redirections that this thread is inside of, outermost first. Wrappers of one model know
# nothing of each other, so no one of them can own this.
_ENTERED: ContextVar[tuple["Redirection", ...]] = ContextVar("entered", default=())


class ModelProxy:
    """Passes calls, and the attributes that it lacks itself, on to `self.model`."""

    model: "PreTrainedModel"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries go by this, in `isinstance` and in a pipeline's list of supported models."""
        return type(vars(self).get("model", self))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Runs the model's forward pass, which does not use the store."""
        return self.model(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if "model" not in vars(self) or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        found = getattr(self.model, name)
        if not inspect.ismethod(found):
            return found

        @functools.wraps(found)
        def call(*arguments: object, **keywords: object) -> object:
            result = found(*arguments, **keywords)
            # Otherwise `model = model.to(device)` would silently drop the wrapper.
            return self if result is self.model else result

        return call

    def __setattr__(self, name: str, value: object) -> None:
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if not is_own and hasattr(vars(self).get("model"), name):
            setattr(self.model, name, value)
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *dir(type(self)), *dir(self.model)})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"

    def __reduce_ex__(self, protocol: object) -> Any:
        """Refuses copying and pickling, which would take this for an object of `__class__`."""
        raise TypeError(f"a {type(self).__name__} holds an open store; copy or pickle its .model")


class Redirection:
    """Ends the recursion that `model.generate = wrapper.generate` would start.

    The wrapper calls `model.generate` inside `entered`. If that leads back to any wrapper of the
    model, even through a `partial` or a lambda, that one finds `is_entered`, and uses `passed_on`.
    """

    def __init__(self, model: "PreTrainedModel") -> None:
        self._base = base_of(model)
        # PEFT's `generate` calls its base model's, and the user may replace either.
        owners = [model] if model is self._base else [model, self._base]
        self._originals = [(owner, owner.generate) for owner in owners]

    def is_entered(self) -> bool:
        return any(each._base is self._base for each in _ENTERED.get())

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _ENTERED.set((*_ENTERED.get(), self))
        try:
            yield
        finally:
            _ENTERED.reset(token)

    @contextmanager
    def passed_on(self) -> Iterator[Callable[..., object]]:
        """Yields the `generate` that was replaced: first the outer model's, then its base's."""
        replaced = [own for owner, own in self._originals if owner.generate != own]
        depth = _ENTERED.get()[1:].count(self)
        with self.entered():
            yield replaced[depth] if depth < len(replaced) else self._originals[-1][1]

    def undo(self, wrapper: Callable[..., object]) -> None:
        """Gives a model its former `generate` back, if it now has `wrapper` or a partial of it."""
        for owner, own in self._originals:
            if getattr(owner.generate, "func", owner.generate) == wrapper:
                del owner.generate
                if owner.generate != own:
                    owner.generate = own
