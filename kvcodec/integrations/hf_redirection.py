"""Lets a model's `generate` be a wrapper's, while the wrapper calls the model's own.

A user may assign any function to `model.generate`. One that leads to a wrapper may add arguments or
take a lock, so the wrapper's calls must go around it. Any other is a patch that belongs to the
model. The two are told apart by what the function refers to, since calling it would have effects.
"""

import inspect
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from kvcodec.integrations.hf_calls import base_of
from kvcodec.integrations.hf_proxy import ModelProxy

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Generate = Callable[..., object]

_MAX_REFERENCES = 256  # A search for wrappers looks at so many objects, the nearest first.
# The redirections that this thread is inside of, outermost first. Wrappers of one model know
# nothing of each other, so no one of them can own this.
_ENTERED: ContextVar[tuple["Redirection", ...]] = ContextVar("entered", default=())


@dataclass
class _StandIn:
    """Is a model's `generate` during a wrapper's call. Other threads still get `assigned`."""

    own: Generate
    # These are not compared, or `PrefixCheck` would take each call for a change to the model.
    assigned: Generate = field(compare=False)
    thread: int | None = field(compare=False, default_factory=threading.get_ident)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        generate = self.own if self.thread == threading.get_ident() else self.assigned
        return generate(*arguments, **keywords)


class Redirection:
    """Inside `entered`, `model.generate` is the model's own. A wrapper has it as `_redirection`.

    If a function leads to a wrapper in a way that cannot be seen, that wrapper finds `is_entered`,
    and ends the recursion with `passed_on`.
    """

    def __init__(self, model: "PreTrainedModel") -> None:
        model = getattr(model, "_orig_mod", model)  # A compiled model sets attributes on this.
        self._base, self._is_closed = _generating(base_of(model)), False
        # For each owner, the functions that it has had, latest first, down to its class's. PEFT's
        # `generate` calls its base model's, and the user may replace either.
        self._earlier: dict[PreTrainedModel, list[Generate]] = {model: [], self._base: []}
        for owner, functions in self._earlier.items():
            functions.append(_assigned(owner))
            for other in self._reached_by(functions[0]):
                functions += other._earlier.get(owner, [])
            functions.append(_of_class(owner))

    def is_entered(self) -> bool:
        return any(each._base is self._base for each in _ENTERED.get())

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(_ENTERED.reset, _ENTERED.set((*_ENTERED.get(), self)))
            for owner in self._earlier:
                if self._reached_by(_assigned(owner)):
                    owner.generate = stand_in = _StandIn(self._own(owner), owner.generate)
                    stack.callback(_withdraw, owner, stand_in)
            yield

    @contextmanager
    def passed_on(self) -> Iterator[Generate]:
        """Yields the `generate` that was replaced: first the outer model's, then its base's."""
        replaced = [
            self._own(owner)
            for owner in self._earlier
            if not isinstance(owner.generate, _StandIn) and owner.generate != self._own(owner)
        ]
        replaced.append(self._own(self._base))
        depth = _ENTERED.get()[1:].count(self)
        with self.entered():
            yield replaced[depth] if depth < len(replaced) else _of_class(self._base)

    def close(self) -> None:
        """Gives the model the latest `generate` that does not lead only to closed wrappers."""
        self._is_closed = True
        for owner, earlier in self._earlier.items():
            if self._works(_assigned(owner)):
                continue
            owner.generate = next(filter(self._works, earlier))
            if owner.generate == _of_class(owner):
                del owner.generate

    def _works(self, function: Generate) -> bool:
        reached = self._reached_by(function)
        return not reached or not all(each._is_closed for each in reached)

    def _own(self, owner: "PreTrainedModel") -> Generate:
        return next(each for each in self._earlier[owner] if not self._reached_by(each))

    def _reached_by(self, function: Generate) -> list["Redirection"]:
        """Returns those of the model's wrappers whose `generate` a function refers to."""
        stock = list(map(_of_class, self._earlier))
        queue: deque[tuple[Any, tuple[str, ...]]] = deque([(function, ())])
        seen: dict[object, object] = {}  # It holds each object, so that no other gets its id.
        reached = []
        while queue and len(seen) < _MAX_REFERENCES:
            held, names = queue.popleft()
            is_method = type(held) is MethodType
            is_models = any(held is owner for owner in self._earlier)
            if (id(held), names) in seen or is_models or (is_method and held in stock):
                continue
            seen[id(held), names] = held
            if is_method and issubclass(type(held.__self__), ModelProxy):
                if held.__name__ == "generate":
                    # A wrapper that is still being made has none yet.
                    reached.append(vars(held.__self__).get("_redirection"))
                    continue
            queue.extend(_references(held, names))
        return [each for each in reached if each and each._base is self._base]


def _references(held: Any, names: tuple[str, ...]) -> Iterator[tuple[object, tuple[str, ...]]]:
    """Yields what can be reached from an object by code that uses these attribute names.

    Each comes with the names for the next step. Nothing is called, not even a property.
    """
    kind, found = type(held), []
    if kind is FunctionType:
        names = held.__code__.co_names
        for cell in held.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                found.append(cell.cell_contents)
        found += [held.__globals__.get(name) for name in names]
        found += [held.__defaults__, held.__kwdefaults__]
    elif kind is MethodType or issubclass(kind, partial):
        function = held.__func__ if kind is MethodType else held.func
        names = function.__code__.co_names if type(function) is FunctionType else ()
        bound = [held.__self__] if kind is MethodType else [held.args, held.keywords]
        found = [function, *bound]
    elif kind in (dict, list, tuple):
        found = list(islice(held.values() if kind is dict else held, _MAX_REFERENCES))
    else:
        for name in (*names, "__call__"):
            value = inspect.getattr_static(held, name, None)
            is_method = value is inspect.getattr_static(kind, name, None)
            if type(value) is FunctionType and is_method:
                value = MethodType(value, held)
            found.append(value)
    return ((each, names) for each in found if each is not None)


def _generating(model: "PreTrainedModel") -> "PreTrainedModel":
    """Returns the model, or the one inside it whose `generate` it borrows, as `LoraModel` does."""
    return next((each for each in model.modules() if hasattr(type(each), "generate")), model)


def _of_class(owner: "PreTrainedModel") -> Generate:
    """Returns `generate` as it is without an assignment to the model."""
    owner = _generating(owner)
    return MethodType(type(owner).generate, owner)


def _assigned(owner: "PreTrainedModel") -> Generate:
    """Returns the model's `generate`, without the stand-ins of calls that are running."""
    function = owner.generate
    while isinstance(function, _StandIn):
        function = function.assigned
    return function


def _withdraw(owner: "PreTrainedModel", stand_in: _StandIn) -> None:
    """Ends a stand-in. If another thread's lies on top of it, that thread removes both."""
    stand_in.thread = None
    while isinstance(top := owner.generate, _StandIn) and top.thread is None:
        owner.generate = top.assigned
