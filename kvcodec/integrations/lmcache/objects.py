"""LMCache's objects as KV caches, and the bytes that are stored for them.

An object is one chunk of tokens: a tensor `[planes, layers, tokens, width]` for each group of
layers. Two planes are keys and values. In one plane, whose axis may be left out, each head has its
key and then its value, or else there is one MLA latent.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import xxhash

from kvcodec import codec
from kvcodec.cache import KVCache
from kvcodec.coding.rate import Setting
from kvcodec.container import Container
from kvcodec.errors import KVCodecError, UnknownFormatError, brief, damaged, whole_number
from kvcodec.integrations.lmcache.heads import Heads, split_heads
from kvcodec.layout import Layout

DEFAULT_BITS = 4
_FRAME = struct.Struct("<4sIQ")  # magic, version, bytes of the .kvc that follows
_MAGIC, _VERSION = b"\x89KVL", 1
_SETTINGS = ("bits", "error", "max_error", "lossless")
_OPTIONS = (*_SETTINGS, "model", "pad", "fp8", "threads", "max_workers")
_FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, *_FP8.values())


def name_of(key: Any) -> str:
    """The name of the object that has this `ObjectKey`."""
    parts = (key.chunk_hash.hex(), key.model_name, key.kv_rank, key.object_group_id, key.cache_salt)
    return repr(parts)


class ObjectCoder:
    """Codes objects by the options of an L2 adapter's "serde" entry."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        for name in options.keys() - _OPTIONS:
            raise KVCodecError(f"unknown option {brief(name)}; known are {', '.join(_OPTIONS)}")
        for name in ("lossless", "pad"):
            if not isinstance(options.get(name, False), bool):
                raise KVCodecError(f'"{name}" must be true or false, not {brief(options[name])}')
        given = {name: options[name] for name in _SETTINGS if name in options}
        if all(value is None or value is False for value in given.values()):
            given = {"bits": DEFAULT_BITS}
        self._setting = Setting.one_of(**given)
        self._pads = options.get("pad", True)
        if self._pads and self._setting.name != "bits":
            raise KVCodecError(
                f'with "{self._setting.name}" sizes vary, and LMCache\'s own adapters miss on '
                'every short object; use "bits", or "pad": false with kvcodec\'s FileAdapter'
            )
        self._heads = None
        if self._setting.name != "lossless":
            if not isinstance(options.get("model"), str):
                raise KVCodecError('a lossy setting needs "model": the name or directory of it')
            self._heads = Heads.of_model(options["model"])
        if options.get("fp8") not in (None, *_FP8):
            raise KVCodecError(f'"fp8" must be "e4m3" or "e5m2", not {brief(options["fp8"])}')
        self._fp8 = _FP8.get(options.get("fp8", ""))
        self._threads = whole_number("threads", options.get("threads", 4), 1, 1024)
        self.workers = whole_number("max_workers", options.get("max_workers", 1), 1, 1024)

    def room(self, shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]) -> int:
        """The bytes to reserve for an object. With padding, all of them are stored."""
        if self._setting.name == "bits":
            return int(sum(map(math.prod, shapes)) * self._setting.value / 8)
        # Far more than noise needs, yet far less than `max_size`, for this is taken out of L1.
        raw = sum(math.prod(s) * dtype.itemsize for s, dtype in zip(shapes, dtypes, strict=True))
        return raw + raw // 2 + (1 << 16)

    def encode(self, groups: Sequence[torch.Tensor], out: torch.Tensor, name: str) -> int:
        """Writes the object called `name` into `room` bytes. Returns how many are to be stored."""
        cache = self._cache(groups, name)
        options: dict[str, Any] = dict([self._setting])
        if "bits" in options:
            options["bits"] = (len(out) - _FRAME.size) * 8 / cache.layout().size
        size = codec.compress_into(out[_FRAME.size :], cache, threads=self._threads, **options)
        _FRAME.pack_into(out.numpy().data, 0, _MAGIC, _VERSION, size)
        if not self._pads:
            return _FRAME.size + size
        out[_FRAME.size + size :] = 0  # the buffer last held somebody else's cache
        return len(out)

    def decode(self, stored: torch.Tensor, groups: Sequence[torch.Tensor], name: str) -> None:
        """Fills all of `groups`, or raises."""
        chunk = Container(_unframed(stored))
        layout = chunk.header.layout
        if layout.attributes.metadata != self._metadata(groups, name):
            raise KVCodecError("an object was stored for another key or shape; delete it")
        planes = [self._planes(group) for group in groups]
        cache = _each_plane_as_keys(planes) if self._heads is None else _as_stored(planes, layout)
        if _shapes(cache.layout()) != _shapes(layout):
            raise damaged("an object's arrays do not make up the shape that it was stored for")
        codec.decompress_into(chunk, cache.keys, cache.values, threads=self._threads)

    def _cache(self, groups: Sequence[torch.Tensor], name: str) -> KVCache:
        """A view of the object.

        Its positions are unknown, but RoPE still helps: undoing it from position 0 leaves all of
        the chunk's keys turned by the same angles.
        """
        planes = [self._planes(group) for group in groups]
        cache = _each_plane_as_keys(planes) if self._heads is None else self._heads.cache_of(planes)
        cache.metadata = self._metadata(groups, name)
        return cache

    def _metadata(self, groups: Sequence[torch.Tensor], name: str) -> dict[str, str]:
        forms = [(list(group.shape), str(group.dtype)) for group in groups]
        identity = repr((name, forms, self._heads is None))
        return {"object": xxhash.xxh3_128_hexdigest(identity.encode())}

    def _planes(self, group: torch.Tensor) -> torch.Tensor:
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
    """The .kvc in a stored object."""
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
    """Lossless coding need not tell heads apart, nor keys from values."""
    layers = [layer[None] for group in groups for plane in group for layer in plane]
    return KVCache(layers, [None] * len(layers))


def _as_stored(groups: Sequence[torch.Tensor], layout: Layout) -> KVCache:
    """Views with the heads that the writer chose, which need not be those that we would."""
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
