"""Lets a wrapper stand where its model does."""

import functools
import inspect
from typing import TYPE_CHECKING, Any

from kvcodec.integrations.hf import import_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedModel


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
        """Keeps what a program sets on the wrapper, but for the config that `generate` reads."""
        is_for_model = (
            name == "generation_config"
            and isinstance(value, import_transformers().GenerationConfig)
            and "model" in vars(self)
            and not hasattr(type(self), name)
        )
        if is_for_model:
            vars(self).pop(name, None)
            setattr(self.model, name, value)
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *dir(type(self)), *dir(self.model)})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"

    def __reduce_ex__(self, protocol: object) -> Any:
        """Refuses copying and pickling, which would take this for an object of `__class__`."""
        raise TypeError(
            f"a {type(self).__name__} holds a store, so copy or pickle its .model instead. If that "
            "model's `generate` has been replaced with the wrapper's, close the wrapper first"
        )
