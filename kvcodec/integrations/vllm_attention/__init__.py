"""A vLLM attention backend and cache type over `PagedCache` (docs/vllm-attention.md).

`plugin` registers the names of `dtypes` with vLLM, and picks `backend` for the layers that have
one. In each step `builder` describes the batch once, and `layer` attends over it in every layer.
`prefill` has the path for long prompts, and `refusals` lists what cannot be served.

Only `plugin`, `backend`, `builder` and `layer` import vLLM, so the rest is tested without it.
"""
