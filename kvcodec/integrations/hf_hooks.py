"""Mutes and watches the forward hooks that a user has put on a model.

A hook that only observes must see the user's calls and none of ours. A hook that alters what it is
given produces caches that no key describes. Only calling a hook tells which kind it is.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as torch_modules
from torch.utils._pytree import tree_leaves

from kvcodec.integrations.hf_identity import checksum

# These libraries' hooks belong to the model: they move tensors, apply adapters or collect outputs.
_LIBRARIES = ("torch", "transformers", "peft", "accelerate")
ALTERING_HOOK = "a forward hook that changes what it is given"
_FAILING_HOOK = "a forward hook that fails on part of a prompt"


class Hook(NamedTuple):
    """A user's hook, which torch keeps as `registry[handle]`."""

    registry: dict[int, Callable[..., object]]
    handle: int
    function: Callable[..., object]
    is_pre_hook: bool


class HookError(Exception):
    """Stops a forward pass that a hook must see with the whole prompt. Its text says why."""


class UserHooks:
    """Finds the user's hooks on a model, and remembers which have altered what they were given."""

    def __init__(self, model: Module) -> None:
        self._model = model
        self._altering: set[int] = set()

    def exist(self) -> bool:
        return any(self._find())

    def any_alters(self) -> bool:
        """Returns whether a hook that has altered something is still on the model."""
        if self._altering:
            self._altering &= {hook.handle for hook in self._find()}
        return bool(self._altering)

    def muted(self) -> AbstractContextManager[None]:
        """Returns a context in which the current thread does not call the hooks."""
        return self._intercepted(lambda hook, arguments: None)

    def watched(self, *, interrupt: bool) -> AbstractContextManager[None]:
        """Returns a context in which the hooks run, and those that alter something are noted.

        With `interrupt`, a hook that alters or fails on its first call raises `HookError`. That
        call is in the prefill, when `generate` can still be started again.
        """
        called: set[tuple[int, int]] = set()  # a global hook has a first call for each module

        def watch(hook: Hook, arguments: tuple[object, ...]) -> object:
            site = hook.handle, id(arguments[0])
            may_interrupt = interrupt and site not in called
            called.add(site)
            try:
                result, altered = _call(hook, arguments)
            except (IndexError, RuntimeError) as error:  # a position or a shape does not fit
                if may_interrupt:
                    raise HookError(_FAILING_HOOK) from error
                raise
            if altered:
                self._altering.add(hook.handle)
                if may_interrupt:
                    raise HookError(ALTERING_HOOK)
            return result

        return self._intercepted(watch)

    def _find(self) -> Iterator[Hook]:
        pairs = [(torch_modules._global_forward_pre_hooks, torch_modules._global_forward_hooks)]
        pairs += [(each._forward_pre_hooks, each._forward_hooks) for each in self._model.modules()]
        for before, after in pairs:
            for registry in (before, after):
                for handle, function in list(registry.items()):
                    if _package_of(function) not in _LIBRARIES:
                        yield Hook(registry, handle, function, is_pre_hook=registry is before)

    @contextmanager
    def _intercepted(self, instead: Callable[[Hook, tuple[object, ...]], object]) -> Iterator[None]:
        """Makes this thread call `instead` in place of each hook. Other threads are unaffected."""
        hooks, threads = list(self._find()), {threading.get_ident()}

        def stand_in(hook: Hook, *arguments: object) -> object:
            if threading.get_ident() in threads:
                return instead(hook, arguments)
            return hook.function(*arguments)

        for hook in hooks:
            hook.registry[hook.handle] = partial(stand_in, hook)
        try:
            yield
        finally:
            threads.clear()  # a stand-in that another thread still holds must now call the hook
            for hook in hooks:
                if hook.handle in hook.registry:  # a hook may remove itself
                    hook.registry[hook.handle] = hook.function


def _package_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _call(hook: Hook, arguments: tuple[object, ...]) -> tuple[object, bool]:
    """Returns the hook's result, and whether it replaced anything or wrote to a tensor."""

    def replaceable() -> list[object]:
        # The module comes first. A pre-hook may replace the inputs, and any other the output.
        return tree_leaves(arguments[1:] if hook.is_pre_hook else arguments[-1])

    tensors = [leaf for leaf in tree_leaves(arguments[1:]) if isinstance(leaf, Tensor)]
    given, contents = replaceable(), checksum(tensors)
    result = hook.function(*arguments)
    passed_on = replaceable() if result is None else tree_leaves(result)
    replaced = list(map(id, passed_on)) != list(map(id, given))
    return result, replaced or checksum(tensors) != contents
