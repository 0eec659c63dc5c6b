"""Adapters for transformers, vLLM and LMCache. Each imports its library only when it is used.

- `hf` converts between a `KVCache` and transformers' cache.
- `hf_store` has `CachedModel`, which puts a store behind `generate`. It is built from `hf_calls`,
  `hf_check`, `hf_hooks` and `hf_identity`.
- `hf_attention` lets a transformers model generate from a quantised cache.
- `vllm` is a KV connector, and `lmcache` is a serde.
"""
