"""Adapters for other libraries. Each imports its library only when it is used.

- `hf` converts between a `KVCache` and transformers' cache.
- `hf_store` has `CachedModel`, which puts a store behind `generate`. `hf_proxy` and
  `hf_redirection` let it stand in for the model. `hf_calls` and `hf_prompts` read a call,
  `hf_planning` decides what to load and store, and `hf_serving` does it. `hf_check`, `hf_hooks` and
  `hf_identity` keep hits right.
- `hf_attention` lets a transformers model generate from a quantised cache.
- `vllm` is a KV connector, `vllm_attention` a cache dtype with its attention backend, and `lmcache`
  a serde.
- `prometheus` has a collector of a store's metrics.
"""
