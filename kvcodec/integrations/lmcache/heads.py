"""Works out what LMCache does not tell a serde: how a row divides into heads, and their RoPE.

A group `[planes, layers, tokens, width]` holds layers whose heads are alike, but it says neither
which layers those are nor among how many ranks their heads were shared out. The model's config
lists the kinds of layer that there are. The object's shapes narrow them down, and where several
still fit, the keys themselves show which RoPE rotated them.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.integrations.vllm.channels import expanded_rope, family_in_vllm
from kvcodec.rope import MAX_DIM, Rope
from kvcodec.rope.config import head_dim, is_latent, layers_of, rope_of_layer, text_settings
from kvcodec.rope.families import Settings
from kvcodec.rope.layers import one_if_alike
from kvcodec.rope_search import likeliest

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_MAX_HEADS = 4096  # bounds the search over numbers of ranks, whatever a config claims


class LayerKind(NamedTuple):
    """The layers of a model that have heads of one number and size."""

    heads: int  # on all ranks together
    key_dim: int
    value_dim: int
    ropes: tuple[Rope | None, ...]  # one for each such layer, in the model's order

    def head_width(self, group: torch.Tensor) -> int:
        """Returns how many numbers of one of the group's rows belong to each head."""
        return self.key_dim if len(group) == 2 else self.key_dim + self.value_dim

    def fills(self, group: torch.Tensor, ranks: int) -> bool:
        """Returns whether one rank's share of the heads is as wide as the group's rows."""
        return group.shape[-1] == max(self.heads // ranks, 1) * self.head_width(group)

    def split(self, group: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns views of the keys and the values. With two planes, narrow values are padded."""
        return split_heads(group, self.key_dim, self.key_dim if len(group) == 2 else self.value_dim)

    def readings(self, group: torch.Tensor, layer: int) -> list[tuple[torch.Tensor, Rope | None]]:
        """Pairs each RoPE that a layer may have, commonest first, with the array it rotates."""
        keys, values = self.split(group)
        ropes = sorted(dict.fromkeys(self.ropes), key=self.ropes.count, reverse=True)
        rotated = values if any(rope and rope.on_values for rope in ropes) else keys
        return [(rotated[layer], rope) for rope in ropes]

    def ropes_in(self, group: torch.Tensor) -> Sequence[Rope | None]:
        """Returns each layer's RoPE. If the group has only some of the layers, the keys decide."""
        if group.shape[1] == len(self.ropes):
            return self.ropes
        by_layer = (self.readings(group, layer) for layer in range(group.shape[1]))
        return [readings[likeliest(readings)][1] for readings in by_layer]


class Heads:
    """Divides the rows of a model's objects into heads, going by the model's config."""

    def __init__(self, config: object) -> None:
        settings = text_settings(config)
        # LMCache passes a recurrent state off as pages of numbers, and rounding would ruin it.
        others = set(settings.get("layer_types") or ()) - _ATTENTION_LAYERS
        if others or any("mamba" in name or name.startswith("linear_") for name in settings):
            raise KVCodecError('this model has layers that are not attention; use "lossless"')
        try:
            self._kinds = _kinds_of(settings)
        except (KeyError, TypeError, ZeroDivisionError):
            raise KVCodecError('this model\'s config names no heads; use "lossless"') from None

    @staticmethod
    def of_model(model: str) -> "Heads":
        """Reads the config of the model with this name or directory."""
        from transformers import AutoConfig

        try:
            config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise KVCodecError(f"cannot read the config of {brief(model)}: {error}") from None
        return Heads(config.get_text_config())

    def cache_of(self, groups: Sequence[torch.Tensor]) -> KVCache:
        """Returns one view of all of an object's groups."""
        kinds = [(group, self._kind_of(group, groups)) for group in groups]
        keys, values = zip(*(kind.split(group) for group, kind in kinds), strict=True)
        ropes = [rope for group, kind in kinds for rope in kind.ropes_in(group)]
        return KVCache(chain(*keys), chain(*values), rope=one_if_alike(ropes))

    def _kind_of(self, group: torch.Tensor, groups: Sequence[torch.Tensor]) -> LayerKind:
        """Returns the likeliest kind of layer for `group`, one of an object's `groups`."""
        kinds = self._kinds
        dividing = [kind for kind in kinds if not group.shape[-1] % kind.head_width(group)]
        if len(dividing) < 2:
            return (dividing or kinds)[0]  # `split` refuses a kind that does not divide the rows
        # Under tensor parallelism, one number of ranks must explain every group's width.
        possible_ranks = [
            ranks
            for ranks in range(1, max(kind.heads for kind in kinds) + 1)
            if all(any(kind.fills(each, ranks) for kind in kinds) for each in groups)
        ]
        fitting = [kind for kind in dividing if any(kind.fills(group, n) for n in possible_ranks)]
        # A kind's layers are usually all in one group, or all in the groups of one width.
        as_wide = sum(each.shape[1] for each in groups if each.shape[-1] == group.shape[-1])
        candidates = sorted(
            fitting or dividing,
            key=lambda kind: (len(kind.ropes) != as_wide, len(kind.ropes) != group.shape[1]),
        )
        # The keys of one layer decide. `likeliest` keeps the first choice unless another is better.
        middle = group.shape[1] // 2
        choices = [(kind, each) for kind in candidates for each in kind.readings(group, middle)]
        return choices[likeliest([reading for _, reading in choices])][0]


def split_heads(
    group: torch.Tensor, key_dim: int, value_dim: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns views of a group's keys and of its values, as `[layers, heads, tokens, dim]`."""

    def by_head(plane: torch.Tensor, dim: int) -> torch.Tensor:
        if plane.shape[-1] % dim:
            raise KVCodecError(
                f"rows of {plane.shape[-1]} numbers do not divide into heads of {dim}; "
                'the serde\'s "model" must be the one that is served'
            )
        return plane.unflatten(-1, (-1, dim)).transpose(1, 2)

    if len(group) == 2:
        return by_head(group[0], key_dim), by_head(group[1], value_dim)
    both = by_head(group[0], key_dim + value_dim)
    return both[..., :key_dim], both[..., key_dim:]


def _kinds_of(settings: Settings) -> list[LayerKind]:
    """Lists the kinds of layer as vLLM keeps them, the commonest first.

    An MLA layer counts twice, since vLLM keeps it as a latent or, if told to, as whole heads.
    """
    family = family_in_vllm(settings)
    layers = list(layers_of(settings, family))
    sharing = settings.get("num_kv_shared_layers") or 0  # the last layers read others' caches
    # The keys are the number of heads, the key dimension and the value dimension.
    ropes: dict[tuple[int, int, int], list[Rope | None]] = defaultdict(list)
    for layer in layers[: max(len(layers) - sharing, 1)]:
        rope = rope_of_layer(layer, family, 0)
        queries = layer.get("num_attention_heads") or layer["n_head"]
        if is_latent(layer):
            ropes[1, layer["kv_lora_rank"], layer["qk_rope_head_dim"]].append(rope)
            whole = layer.get("qk_nope_head_dim", 0) + layer["qk_rope_head_dim"]
            ropes[queries, whole, whole].append(expanded_rope(rope, layer))
        else:
            heads, dim = layer.get("num_key_value_heads") or queries, head_dim(layer)
            ropes[heads, dim, layer.get("v_head_dim") or dim].append(rope)
    kinds = [
        LayerKind(
            heads=whole_number("the config's number of heads", heads, 1, _MAX_HEADS),
            key_dim=whole_number("the config's key dimension", key_dim, 1, MAX_DIM),
            value_dim=whole_number("the config's value dimension", value_dim, 1, MAX_DIM),
            ropes=tuple(own),
        )
        for (heads, key_dim, value_dim), own in ropes.items()
    ]
    return sorted(kinds, key=lambda kind: len(kind.ropes), reverse=True)
