"""Expands a .kvc file straight into a paged attention cache, on the GPU if there is one.

Usage: python samples/restore_pages.py CACHE.kvc ORIGINAL.safetensors
"""

import sys
from pathlib import Path

import torch

import kvcodec

PAGE_SIZE, PAGES = 16, 1024

data = Path(sys.argv[1]).read_bytes()
described = kvcodec.info(data)
heads, tokens, dim = described.keys[0].shape[-3:]
ready = kvcodec.plan(data)  # parses, checks, packs the tables and uploads them

# An engine's pool of pages, and the scattered ones that it gave this sequence.
shape = (2, described.layers, PAGES, heads, PAGE_SIZE, dim)
keys, values = torch.zeros(shape, dtype=torch.bfloat16, device=ready.device)
pages = torch.randperm(PAGES, device=ready.device)
positions = torch.arange(tokens, device=ready.device)
slots = pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

ready.run(keys, values, slots=slots)  # one launch for all layers
ready.check()

restored = keys[:, slots // PAGE_SIZE, :, slots % PAGE_SIZE].permute(1, 2, 0, 3).float().cpu()
original = torch.stack(kvcodec.load(sys.argv[2]).keys).float().reshape(restored.shape)
share = (restored - original).norm() / original.norm()
print(f"restored {tokens} tokens into pages on {ready.device}; the keys are off by {share:.1%}")
