"""LMCache's objects as KV caches, and the bytes that are stored for them.

An object is one chunk of tokens: a tensor `[planes, layers, tokens, width]` for each group of
layers. Two planes are keys and values. In one plane, whose axis may be left out, each head has its
key and then its value, or else there is one MLA latent.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import xxhash

from kvcodec import codec
from kvcodec.cache import KVCache
from kvcodec.describe import info
from kvcodec.errors import KVCodecError, brief, damaged, whole_number
from kvcodec.rate import Setting
from kvcodec.rope import Rope

DEFAULT_BITS = 4
_FRAME = struct.Struct("<4sIQ")  # magic, version, bytes of the .kvc that follows
_MAGIC, _VERSION = b"\x89KVL", 1
_SETTINGS = ("bits", "error", "max_error", "lossless")
_OPTIONS = (*_SETTINGS, "model", "pad", "fp8", "threads", "max_workers")
_FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, *_FP8.values())
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class Heads(NamedTuple):
    """What LMCache does not tell a serde: how a token's row divides, and how its keys turn."""

    key_dim: int
    value_dim: int
    rope: Rope | None

    @staticmethod
    def of_model(model: str) -> "Heads":
        from transformers import AutoConfig

        try:
            config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise KVCodecError(f"cannot read the config of {brief(model)}: {error}") from None
        return Heads.of_config(config.get_text_config().to_dict())

    @staticmethod
    def of_config(config: Mapping[str, Any]) -> "Heads":
        # LMCache passes a recurrent state off as pages of numbers, and rounding would ruin it.
        others = set(config.get("layer_types") or ()) - _ATTENTION_LAYERS
        if others or any("mamba" in name or name.startswith("linear_") for name in config):
            raise KVCodecError('this model has layers that are not attention; use "lossless"')
        rope = Rope.from_config(config)
        if isinstance(rope, list):  # a group does not say which layers it holds
            rope = max(rope, key=rope.count)
        if config.get("kv_lora_rank"):
            rope = rope and replace(rope, interleaved=True)
            return Heads(config["kv_lora_rank"], config["qk_rope_head_dim"], rope)
        try:
            hidden = config.get("hidden_size") or config["n_embd"]
            heads = config.get("num_attention_heads") or config["n_head"]
        except KeyError:
            raise KVCodecError('this model\'s config names no heads; use "lossless"') from None
        dim = config.get("head_dim") or hidden // heads
        return Heads(dim, config.get("v_head_dim") or dim, rope)

    def split(self, group: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Views of the keys and of the values, as `[layers, heads, tokens, dim]`."""

        def by_head(plane: torch.Tensor, dim: int) -> torch.Tensor:
            if plane.shape[-1] % dim:
                raise KVCodecError(
                    f"rows of {plane.shape[-1]} numbers do not divide into heads of {dim}; "
                    'the serde\'s "model" must be the one that is served'
                )
            return plane.unflatten(-1, (-1, dim)).transpose(1, 2)

        if len(group) == 2:
            return by_head(group[0], self.key_dim), by_head(group[1], self.value_dim)
        both = by_head(group[0], self.key_dim + self.value_dim)
        return both[..., : self.key_dim], both[..., self.key_dim :]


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
        if len(stored) < _FRAME.size:
            raise damaged("an object is cut short")
        magic, version, size = _FRAME.unpack_from(stored.numpy().data)
        if (magic, version) != (_MAGIC, _VERSION):
            raise KVCodecError("this serde did not write that object; give it storage of its own")
        data, cache = stored[_FRAME.size :][: min(size, len(stored))], self._cache(groups, name)
        if info(data).metadata != cache.metadata:
            raise KVCodecError("an object was stored for another key or shape; delete it")
        codec.decompress_into(data, cache.keys, cache.values, threads=self._threads)

    def _cache(self, groups: Sequence[torch.Tensor], name: str) -> KVCache:
        """A view of the object.

        Its positions are unknown, but RoPE still helps: undoing it from position 0 leaves all of
        the chunk's keys turned by the same angles.
        """
        keys: list[torch.Tensor] = []
        values: list[torch.Tensor | None] = []
        for group in map(self._planes, groups):
            if self._heads is None:
                layers = group.flatten(0, 1)[:, None]
                keys.extend(layers)
                values += [None] * len(layers)
            else:
                k, v = self._heads.split(group)
                keys.extend(k)
                values.extend(v)
        forms = [(list(group.shape), str(group.dtype)) for group in groups]
        identity = xxhash.xxh3_128_hexdigest(repr((name, forms, self._heads is None)).encode())
        rope = self._heads.rope if self._heads else None
        return KVCache(keys, values, rope=rope, metadata={"object": identity})

    def _planes(self, group: torch.Tensor) -> torch.Tensor:
        if group.ndim == 3:
            group = group[None]
        if group.ndim != 4 or len(group) > 2:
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
