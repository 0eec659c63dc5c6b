"""Tells whether a running engine's weights have changed.

vLLM resets its connector whenever it sleeps or pauses, since new weights may follow. Before the
next request, each worker then compares its `Weights` with those that it started with, and the
scheduler's `Epoch` decides from their answers whether what is stored still holds.
"""

import hashlib
import logging
import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from kvcodec.integrations.vllm.messages import Fingerprint

logger = logging.getLogger("kvcodec.vllm")

_PIECE_WORDS = 1 << 21  # hashing a piece takes 16 bytes of the device's memory for each word


def models_with(layers: Collection[Module], modules: Iterable[Module]) -> list[Module]:
    """Returns the outermost `modules` that contain any of the `layers`. Parents must come first."""
    wanted, seen, models = set(layers), set[Module](), []
    for module in modules:
        if module not in seen:
            inside = set(module.modules())
            seen |= inside
            if inside & wanted:
                models.append(module)
    return models


class Weights:
    """The parameters and persistent buffers of a worker's `models`, wherever they are in memory."""

    def __init__(self, models: Sequence[Module]) -> None:
        self._models = models
        self._packed: dict[int, object] = {}  # kept, so that no later object has the same id
        self._first = self._digest()

    def fingerprint(self) -> str:
        """Returns "" for the weights that the worker started with, or else their digest."""
        digest = self._digest()
        return "" if digest == self._first else digest

    def _digest(self) -> str:
        try:
            if not self._models:
                raise LookupError("vLLM does not list the model")
            digest = hashlib.sha256(_hash_tensors(self._tensors()))
        except (LookupError, RuntimeError, TypeError) as error:
            logger.warning("the weights cannot be read (%s), so a pause will end all hits", error)
            return secrets.token_hex(16)
        # The CPU build moves a layer's weights into a function, and makes another for new weights.
        for module in self._modules():
            if packed := getattr(module, "cpu_linear", None):
                self._packed[id(packed)] = packed
                digest.update(id(packed).to_bytes(8))
        return digest.hexdigest()

    def _modules(self) -> Iterator[Module]:
        for model in self._models:
            yield from model.modules()

    def _tensors(self) -> Iterator[Tensor]:
        for module in self._modules():
            yield from module.parameters(recurse=False)
            for name, buffer in module.named_buffers(recurse=False):
                if name not in module._non_persistent_buffers_set:  # those include scratch space
                    yield buffer


class Epoch:
    """Names the engine's current weights, for the salts of its prompts.

    Attributes:
        name: "" for the weights that the engine started with, and None from a reset until all
            workers have answered. Other weights get a random name, since vLLM's own cache may still
            hold pages of the old ones, which must not reach other engines.
    """

    def __init__(self, workers: int) -> None:
        self.name: str | None = ""
        self._workers = workers
        self._resets = 0
        self._answers: list[str] = []
        self._last_changed: tuple[list[str], str] = ([], "")  # the workers' answers, and their name
        self._asked = False

    def reset(self) -> None:
        self.name, self._answers, self._asked = None, [], False
        self._resets += 1

    def take_check(self) -> int | None:
        """Returns the number of the check to ask the workers for, once after each reset."""
        asked, self._asked = self._asked, True
        return None if asked else self._resets

    def receive(self, fingerprints: Iterable[Fingerprint]) -> None:
        self._answers += [each.digest for each in fingerprints if each.check == self._resets]
        if self.name is not None or len(self._answers) < self._workers:
            return
        if not any(self._answers):
            self.name = ""
            return
        if sorted(self._answers) != self._last_changed[0]:
            logger.warning("the weights have changed, so what is stored no longer hits")
            self._last_changed = (sorted(self._answers), secrets.token_hex(16))
        self.name = self._last_changed[1]


def _hash_tensors(tensors: Iterable[Tensor]) -> bytes:
    """Hashes tensors on their own devices, to 8 bytes for each piece.

    This is a multilinear hash: the sum of a piece's 32-bit words times random 64-bit factors,
    modulo 2^64. Two different pieces have the same sum with a probability of at most 2^-32.
    """
    seeded = np.random.default_rng(0)
    drawn = torch.from_numpy(seeded.integers(-(2**63), 2**63, _PIECE_WORDS, np.int64))
    factors: dict[torch.device, Tensor] = {}
    sums: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.is_meta or not tensor.numel():
            continue
        device = tensor.device
        if device not in factors:
            factors[device], sums[device] = drawn.to(device), []
        for piece in _words(tensor.detach()).split(_PIECE_WORDS):
            sums[device].append((piece * factors[device][: len(piece)]).sum())
    return b"".join(torch.stack(each).cpu().numpy().tobytes() for each in sums.values())


def _words(tensor: Tensor) -> Tensor:
    """Views a tensor's memory as 32-bit words, or as bytes if it does not divide into those."""
    in_memory_order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    data = tensor.permute(in_memory_order).contiguous().view(-1).view(torch.uint8)
    return data if len(data) % 4 or data.storage_offset() % 4 else data.view(torch.int32)
