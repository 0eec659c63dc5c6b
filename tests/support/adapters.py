"""Models with PEFT adapters."""

import peft
import torch

from support.models import tiny

NEW, KNOWN = [False, True], [True, True]


def lora(**more):
    return peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False, **more)


def adapted(config):
    """The same weights every time."""
    torch.manual_seed(1)
    config.task_type = "CAUSAL_LM"
    return peft.get_peft_model(tiny(), config).eval()
