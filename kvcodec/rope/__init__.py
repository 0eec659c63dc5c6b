"""Rotary position embeddings, and reading them from a model's config."""

from kvcodec.rope.rotation import MAX_DIM, Rope

__all__ = ["MAX_DIM", "Rope"]
