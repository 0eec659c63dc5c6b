"""Views LMCache's objects as KV caches, and codes them into the bytes that LMCache stores.

An object is one chunk of tokens: a tensor `[planes, layers, tokens, width]` for each group of
layers. Two planes are keys and values. In one plane, whose axis may be left out, each head has its
key and then its value, or else there is one MLA latent.

docs/formats/lmcache.md describes the stored bytes.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import xxhash

from kvcodec import codec
from kvcodec.cache import KVCache
from kvcodec.coding.options import CodingKeywords, CodingOptions
from kvcodec.container import Container
from kvcodec.errors import KVCodecError, UnknownFormatError, brief, damaged, whole_number
from kvcodec.integrations.lmcache.heads import Heads, split_heads
from kvcodec.layout import Layout

if TYPE_CHECKING:
    from lmcache.v1.distributed.api import ObjectKey

DEFAULT_BITS = 4
_DEFAULT_THREADS, _MAX_THREADS = 4, 1024
_FRAME = struct.Struct("<4sIQ")  # magic, version, bytes of the .kvc that follows
_MAGIC, _VERSION = b"\x89KVL", 1
# A serde is not told its tokens' positions, which a profile needs. It uses the default codec.
_NOT_TAKEN = ("profile", "kl", "codec", "lane_ch")
_CODING_NAMES = [name for name in CodingKeywords.__annotations__ if name not in _NOT_TAKEN]
_KNOWN_NAMES = (*_CODING_NAMES, "model", "pad", "fp8", "max_workers")
_FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, *_FP8.values())


def name_of(key: "ObjectKey") -> str:
    """Returns the name of the object with this key. Stored objects hold a hash of that name."""
    parts = (key.chunk_hash.hex(), key.model_name, key.kv_rank, key.object_group_id, key.cache_salt)
    return repr(parts)


class ObjectCoder:
    """Encodes and decodes objects by the settings in an L2 adapter's "serde" entry.

    Attributes:
        workers: how many objects LMCache may code at a time.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        if unknown := options.keys() - _KNOWN_NAMES:
            known = ", ".join(_KNOWN_NAMES)
            raise KVCodecError(f"unknown option {brief(unknown.pop())}; known are {known}")
        for name in ("lossless", "pad"):
            if not isinstance(options.get(name, False), bool):
                raise KVCodecError(f'"{name}" must be true or false, not {brief(options[name])}')
        given = {name: options[name] for name in _CODING_NAMES if name in options}
        threads = whole_number("threads", given.pop("threads", _DEFAULT_THREADS), 1, _MAX_THREADS)
        mix = given.pop("mix", False)
        if all(value is None or value is False for value in given.values()):
            given = {"bits": DEFAULT_BITS}
        self._options = CodingOptions(threads=threads, mix=mix, **given)
        self._pads = options.get("pad", True)
        if self._pads and self._options.bits is None:
            raise KVCodecError(
                f'with "{self._options.setting.name}" sizes vary, and LMCache\'s own adapters miss '
                'on every short object; use "bits", or "pad": false with kvcodec\'s FileAdapter'
            )
        self._heads = None  # lossless coding need not tell heads apart
        if not self._options.lossless:
            if not isinstance(options.get("model"), str):
                raise KVCodecError('a lossy setting needs "model": the name or directory of it')
            self._heads = Heads.of_model(options["model"])
        if options.get("fp8") not in (None, *_FP8):
            raise KVCodecError(f'"fp8" must be "e4m3" or "e5m2", not {brief(options["fp8"])}')
        self._fp8 = _FP8.get(options.get("fp8", ""))
        self.workers = whole_number("max_workers", options.get("max_workers", 1), 1, _MAX_THREADS)

    def reserved_size(self, shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]) -> int:
        """Returns how many bytes to reserve for an object. With padding, all of them are stored."""
        if self._options.bits is not None:
            return int(sum(map(math.prod, shapes)) * self._options.setting.value / 8)
        # This is far more than even noise needs. `max_size` is larger still, and would waste
        # LMCache's L1 memory, which the reserve is taken from.
        raw = sum(math.prod(s) * dtype.itemsize for s, dtype in zip(shapes, dtypes, strict=True))
        return raw + raw // 2 + (1 << 16)

    def encode(self, groups: Sequence[torch.Tensor], out: torch.Tensor, name: str) -> int:
        """Codes the object into `out`, of `reserved_size`. Returns how many bytes to store.

        The object's positions are unknown, but RoPE still helps: undoing it from position 0 leaves
        all of the chunk's keys rotated by the same angles.
        """
        planes = [self._planes(group) for group in groups]
        cache = _each_plane_as_keys(planes) if self._heads is None else self._heads.cache_of(planes)
        cache.metadata = self._metadata(groups, name)
        options = self._options
        if options.bits is not None:  # the frame counts towards the bits too
            options = replace(options, bits=(len(out) - _FRAME.size) * 8 / cache.layout().size)
        size = codec.compress_into(out[_FRAME.size :], cache, options)
        _FRAME.pack_into(out.numpy().data, 0, _MAGIC, _VERSION, size)
        if not self._pads:
            return _FRAME.size + size
        out[_FRAME.size + size :] = 0  # the buffer last held somebody else's cache
        return len(out)

    def decode(self, stored: torch.Tensor, groups: Sequence[torch.Tensor], name: str) -> None:
        """Fills all of `groups` from the stored object called `name`, or raises."""
        chunk = Container(_unframed(stored))
        layout = chunk.header.layout
        if layout.attributes.metadata != self._metadata(groups, name):
            raise KVCodecError("an object was stored for another key or shape; delete it")
        planes = [self._planes(group) for group in groups]
        cache = _each_plane_as_keys(planes) if self._heads is None else _as_stored(planes, layout)
        if _shapes(cache.layout()) != _shapes(layout):
            raise damaged("an object's arrays do not make up the shape that it was stored for")
        codec.decompress_into(chunk, cache.keys, cache.values, threads=self._options.threads)

    def _metadata(self, groups: Sequence[torch.Tensor], name: str) -> dict[str, str]:
        """Returns a hash that ties a stored object to its key, its shapes and its arrangement."""
        forms = [(list(group.shape), str(group.dtype)) for group in groups]
        identity = repr((name, forms, self._heads is None))
        return {"object": xxhash.xxh3_128_hexdigest(identity.encode())}

    def _planes(self, group: torch.Tensor) -> torch.Tensor:
        """Views a group as floating-point numbers `[planes, layers, tokens, width]`."""
        if group.ndim == 3:
            group = group[None]
        if group.ndim != 4 or len(group) > 2 or not group.numel():
            raise KVCodecError(f"an object of shape {list(group.shape)} is not a known KV layout")
        if group.dtype in _FLOATS:
            return group
        if self._heads is None:  # lossless coding keeps any bits, whatever they are taken for
            return group.view(torch.float8_e4m3fn)
        if group.dtype != torch.uint8 or self._fp8 is None:
            raise KVCodecError(
                f'cannot round an object of {group.dtype}; use "lossless", or for a plain fp8 '
                'cache say "fp8": "e4m3" or "e5m2"'
            )
        return group.view(self._fp8)


def _unframed(stored: torch.Tensor) -> torch.Tensor:
    """Returns the .kvc in a stored object, without the frame and the padding."""
    if len(stored) < _FRAME.size:
        raise damaged("an object is cut short")
    magic, version, size = _FRAME.unpack_from(stored.numpy().data)
    if magic != _MAGIC or version < _VERSION:
        raise KVCodecError("this serde did not write that object; give it storage of its own")
    if version > _VERSION:
        raise UnknownFormatError(
            f"this object is of version {version}, and only version {_VERSION} is known; "
            "it needs a newer kvcodec"
        )
    return stored[_FRAME.size :][: min(size, len(stored))]


def _each_plane_as_keys(groups: Sequence[torch.Tensor]) -> KVCache:
    """Views each layer of each plane as one head of keys, which will do for lossless coding."""
    layers = [layer[None] for group in groups for plane in group for layer in plane]
    return KVCache(layers, [None] * len(layers))


def _as_stored(groups: Sequence[torch.Tensor], layout: Layout) -> KVCache:
    """Views the groups with the heads that the writer chose, whichever we would choose."""
    keys: list[torch.Tensor] = []
    values: list[torch.Tensor] = []
    dims = {(array.layer, array.kind): array.dim for array in layout.arrays}
    for group in groups:
        key_dim, value_dim = (dims.get((len(keys), kind)) for kind in ("keys", "values"))
        if key_dim is None or value_dim is None:
            raise damaged("an object lacks the keys or values of a layer")
        own_keys, own_values = split_heads(group, key_dim, value_dim)
        keys.extend(own_keys)
        values.extend(own_values)
    return KVCache(keys, values)


def _shapes(layout: Layout) -> list[tuple[int, str, tuple[int, ...]]]:
    return [(array.layer, array.kind, array.shape) for array in layout.arrays]
