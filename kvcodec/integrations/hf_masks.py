"""The masks of the "kvcodec" attention. `hf_attention` explains how they reach it."""

from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor

from kvcodec.errors import KVCodecError
from kvcodec.integrations.hf import import_transformers
from kvcodec.integrations.hf_plain_attention import plain_mask

if TYPE_CHECKING:
    from kvcodec.integrations.hf_attention import QuantizedModelCache

_transformers: Any = import_transformers()


class KvLength(int):
    """A mask's length, whose type tells the mask function that the cache is ours."""

    cache: "QuantizedModelCache"


class _MaskReadError(KVCodecError, AttributeError):
    """A model used the mask itself. This is an AttributeError too, so that `hasattr` works."""

    def __init__(self) -> None:
        super().__init__("this cache cannot serve a model that reads or changes its own mask")


class Packing(NamedTuple):
    """Moves padding behind the real tokens, the only place where `QuantizedCache` takes it."""

    order: Tensor  # [batch, 1, tokens, 1]
    counts: Tensor  # of each sequence's real tokens

    def packed(self, x: Tensor) -> Tensor:
        return x.take_along_dim(self.order, 2)

    def unpacked(self, x: Tensor) -> Tensor:
        return torch.empty_like(x).scatter_(2, self.order.expand_as(x), x)


class PaddingMask:
    """Stands in for a mask tensor, and says which tokens are real rather than padding.

    The layers of one forward pass share it. Any use of it as a tensor raises `_MaskReadError`.

    Attributes:
        real: bool `[batch, all tokens so far]` on the CPU, or None if there is no padding.
        seen: how many of those tokens were cached before this pass.
    """

    def __init__(
        self,
        cache: "QuantizedModelCache",
        real: Tensor | None,
        *,
        seen: int,
        window: int | None,
        is_causal: bool,
    ) -> None:
        self.cache, self.real, self.seen = cache, real, seen
        self.window, self.is_causal = window, is_causal
        self._packings: dict[tuple[int, int, torch.device], Packing | None] = {}

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise _MaskReadError

    __setitem__ = __invert__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __and__ = __or__ = _refuse

    def __getitem__(self, index: object) -> Self:
        """Allows `mask[:, :, -n:, :]`, since Gemma 4's last layers take only the last queries."""
        match index:
            case (batch, heads, slice(stop=None, step=None), keys) if all(
                isinstance(each, slice) and each == slice(None) for each in (batch, heads, keys)
            ):
                return self
        raise _MaskReadError

    def __getattr__(self, name: str) -> NoReturn:
        raise _MaskReadError

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise _MaskReadError

    def packing(self, first: int, end: int, device: torch.device) -> Packing | None:
        """Returns the packing of these columns, or None if they have no padding."""
        if self.real is None:
            return None
        if (key := (first, end, device)) not in self._packings:
            self._packings[key] = None
            if not (real := self.real[:, first:end]).all():
                order = (~real).argsort(dim=1, stable=True)[:, None, :, None]
                self._packings[key] = Packing(order.to(device), real.sum(1).to(device, torch.int32))
        return self._packings[key]


def make_mask(**given: Any) -> PaddingMask | Tensor | None:
    """Makes a forward pass's mask: a `PaddingMask` for our cache, or else a plain one."""
    if not isinstance(kv_length := given["kv_length"], KvLength):
        return plain_mask(**given)
    real, seen = given.get("attention_mask"), kv_length - given["q_length"]
    if real is not None and tuple(real.shape) != (given["batch_size"], kv_length):
        raise KVCodecError(f"attention_mask must cover all {kv_length} tokens, the cached ones too")
    # This copy is the one wait for the GPU. All that follows reads the mask on the host.
    if real is not None and (real := real.to("cpu", copy=True)).all():
        real = None
    cache = kv_length.cache
    if not _same_padding(cache.own_layers[0].real, None if real is None else real[:, :seen]):
        raise KVCodecError(
            "attention_mask differs from the one that the cached tokens came with, or pads a "
            "restored cache; padding is not stored, so it cannot change afterwards"
        )
    is_causal = not given.get("use_vmap") and _is_causal(given)
    return PaddingMask(cache, real, seen=seen, window=given.get("local_size"), is_causal=is_causal)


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
