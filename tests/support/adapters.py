"""Tiny models with PEFT adapters."""

import peft
import torch

from support.models import tiny

# `support.models.hits` returns these for a prompt that the store lacks, and for one that it has.
NEW, KNOWN = [False, True], [True, True]


def lora(**more):
    return peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False, **more)


def adapted(config):
    """Returns a tiny model with this adapter. Its weights are the same every time."""
    torch.manual_seed(1)
    config.task_type = "CAUSAL_LM"
    return peft.get_peft_model(tiny(), config).eval()
