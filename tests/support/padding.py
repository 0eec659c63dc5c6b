"""Padded batches of prompts, and a tiny model that keeps an offset for each row of one."""

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from support.models import SETTINGS


def joined(*parts):
    return torch.cat(parts, 1)


def batch(prompts, side="left"):
    """Returns the ids and the mask for prompts that are each `[1, tokens]`. The pad token is 0."""
    rows = [ids[0] for ids in prompts]
    masks = list(map(torch.ones_like, rows))
    return [pad_sequence(each, batch_first=True, padding_side=side) for each in (rows, masks)]


def qwen2_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(
        text_config=SETTINGS | {"rope_parameters": rope},
        vision_config=vision | {"temporal_patch_size": 1},
        image_token_id=2,
    )
    return transformers.Qwen2VLForConditionalGeneration(config).eval()
