"""The masks of the "kvcodec" attention. `hf_attention` explains how they reach it."""

from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from kvcodec.errors import KVCodecError
from kvcodec.integrations.hf import import_transformers

_transformers: Any = import_transformers()


class KvLength(int):
    """A mask's length, whose type tells the mask function that the cache is ours."""

    cached: Tensor | None  # which of the cached tokens are real


class _MaskReadError(KVCodecError, AttributeError):
    """A model used the mask itself. This is an AttributeError too, so that `hasattr` works."""

    def __init__(self) -> None:
        super().__init__("this cache cannot serve a model that reads or changes its own mask")


class PaddingMask:
    """Stands in for a mask tensor, and says which tokens are real rather than padding.

    The layers of one forward pass share it. Any use of it as a tensor raises `_MaskReadError`.
    """

    def __init__(
        self, real: Tensor | None, tokens: int, window: int | None, is_causal: bool
    ) -> None:
        self.real = real  # bool [batch, all tokens so far]
        self._tokens, self.window, self.is_causal = tokens, window, is_causal

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise _MaskReadError

    __getitem__ = __setitem__ = __invert__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __and__ = __or__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise _MaskReadError

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise _MaskReadError

    @cached_property
    def packing(self) -> tuple[Tensor, Tensor] | None:
        """The order that puts the new real tokens first, and their counts, or None if all are."""
        if self.real is None or (new := self.real[:, -self._tokens :]).all():
            return None
        return (~new).argsort(dim=1, stable=True)[:, None, :, None], new.sum(1, dtype=torch.int32)


def make_mask(**given: Any) -> PaddingMask | Tensor | None:
    """Makes a forward pass's mask: a `PaddingMask` for our cache, or else that of "sdpa"."""
    if not isinstance(kv_length := given["kv_length"], KvLength):
        return _transformers.AttentionMaskInterface()["sdpa"](**given)
    real, new = given.get("attention_mask"), given["q_length"]
    if real is not None and tuple(real.shape) != (given["batch_size"], kv_length):
        raise KVCodecError(f"attention_mask must cover all {kv_length} tokens, the cached ones too")
    if not _same_padding(kv_length.cached, None if real is None else real[:, : kv_length - new]):
        raise KVCodecError(
            "attention_mask differs from the one that the cached tokens came with, or pads a "
            "restored cache; padding is not stored, so it cannot change afterwards"
        )
    is_causal = not given.get("use_vmap") and _is_causal(given)
    return PaddingMask(real, tokens=new, window=given.get("local_size"), is_causal=is_causal)


def _same_padding(old: Tensor | None, new: Tensor | None) -> bool:
    """Returns whether two masks agree. None stands for a mask without padding."""
    if old is not None and new is not None:
        return torch.equal(old, new)
    return all(mask is None or mask.all() for mask in (old, new))


def _is_causal(given: dict[str, Any]) -> bool:
    """Returns whether `make_mask`'s arguments describe a causal or a sliding-window mask.

    It probes two keys for each query: the next one, which a bidirectional mask over an image would
    show, and the first in its window, which chunked attention would hide.
    """
    mask_function, end = given["mask_function"], given["kv_length"]
    if mask_function is _transformers.masking_utils.causal_mask_function:
        return True
    sequences = torch.arange(given["batch_size"], device=given.get("device", "cpu"))[:, None]
    queries = torch.arange(end - given["q_length"], end, device=sequences.device)[None]
    first = (queries - (given.get("local_size") or end) + 1).clamp(min=0)
    ahead = mask_function(sequences, 0, queries[:, :-1], queries[:, 1:])
    return bool(mask_function(sequences, 0, queries, first).all() & ~ahead.any())
