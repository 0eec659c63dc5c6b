"""Codes a cache across its tokens, alone or with a profile (docs/formats/mixing.md)."""
