"""Runs a store's `put_async` calls on a thread and on CUDA streams of its own."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from itertools import filterfalse
from typing import TYPE_CHECKING, TypeVar

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError
from kvcodec.rope.layers import map_shared
from kvcodec.runtime.arrays import is_array, is_tensor
from kvcodec.runtime.picked import PickedRows
from kvcodec.store.save_queue import Job, SaveQueue
from kvcodec.store.statistics import log

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


class PendingPut:
    """A save that goes on in the background. `put_async` returns one."""

    def __init__(self, future: Future[int]) -> None:
        self._future, self._pid = future, os.getpid()

    def done(self) -> bool:
        """Tells, without waiting, whether the cache's tensors may be reused."""
        return self._future.done()

    def wait(self) -> int:
        """Waits until it is done. Returns the tokens compressed, or raises what `put` would have.

        The tiers may still be writing; see the store's `flush`.
        """
        if os.getpid() != self._pid:
            raise KVCodecError("this save belongs to the parent process")
        return 0 if self._future.cancelled() else self._future.result()

    def cancel(self) -> bool:
        """Drops the save unless it has begun, and returns whether it is dropped."""
        return self._future.cancel()


def _is_plain_list(argument: object) -> bool:
    """Tells quickly whether this is a list of token ids or hashes, and so holds no tensor."""
    return isinstance(argument, list | tuple) and set(map(type, argument)) <= {int, bytes}


def snapshot(argument: T) -> T:
    """Copies an argument, so that the caller may change it. A cache's tensors are not copied."""
    if is_tensor(argument):
        return argument.clone()  # type: ignore[return-value]
    if isinstance(argument, KVCache):
        cache = copy.copy(argument)
        vars(cache).update({name: copy.copy(value) for name, value in vars(cache).items()})
        cache.metadata = snapshot(cache.metadata)
        return cache
    if _is_plain_list(argument):
        return copy.copy(argument)  # A deep copy of a prompt would take milliseconds.
    if isinstance(argument, list) and argument and all(map(is_array, argument)):
        return map_shared(snapshot, argument)  # type: ignore[return-value]
    try:
        return copy.deepcopy(argument)
    except (TypeError, RuntimeError):  # `put` will refuse it.
        return argument


def gpus_of(cache: object, *others: object) -> "list[torch.device]":
    """Lists the GPUs that hold any of these tensors. The arguments are not yet checked."""
    layers: list[object] = []
    if isinstance(cache, KVCache):
        named = (each for each in (cache.states, cache.exact_rows) if isinstance(each, dict))
        layers = [cache.keys, cache.values, *(list(each.values()) for each in named)]
    layers += filterfalse(_is_plain_list, others)  # Slots may be a list of tensors.
    arrays = [*(array for kind in layers if isinstance(kind, list) for array in kind), *others]
    devices = {
        array.device for array in arrays if is_tensor(array) or isinstance(array, PickedRows)
    }
    return [device for device in devices if device.type == "cuda"]


class Background:
    """Runs saves one at a time, each after the GPU work that preceded its call."""

    def __init__(self) -> None:
        self._queue = SaveQueue()
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def __len__(self) -> int:
        """The saves that wait or run."""
        return len(self._queue)

    def submit(self, put: Callable[[], int], gpus: "list[torch.device]") -> PendingPut:
        events = [_queued_work(device) for device in gpus]
        future: Future[int] = Future()

        def run() -> None:
            # The host waits, and not the stream, since copies from pageable memory would spin.
            try:
                for event in events:
                    event.synchronize()
                if not future.set_running_or_notify_cancel():
                    return
                with self._own_streams(gpus):
                    tokens = put()
            except Exception as error:
                log.warning("compression failed in the background: %s", error)
                if not future.cancelled():
                    future.set_exception(error)
            else:
                future.set_result(tokens)

        self._queue.submit(Job(run))
        return PendingPut(future)

    @contextlib.contextmanager
    def _own_streams(self, gpus: "list[torch.device]") -> Iterator[None]:
        """Makes them the current ones, and waits for them at the end."""
        with contextlib.ExitStack() as stack:
            for device in gpus:
                import torch

                stack.enter_context(torch.cuda.device(device))
                if device not in self._streams:
                    self._streams[device] = torch.cuda.Stream(device)
                stack.enter_context(torch.cuda.stream(self._streams[device]))
                stack.callback(self._streams[device].synchronize)
            yield

    def flush(self) -> None:
        self._queue.flush()


def _queued_work(device: "torch.device") -> "torch.cuda.Event":
    """Returns an event for the end of the caller's work so far. Waiting for it takes no CPU."""
    import torch

    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True))
