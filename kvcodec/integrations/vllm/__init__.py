"""A KV connector that keeps the caches of vLLM's prompts in a `PrefixStore` (docs/engines.md).

`connector` implements vLLM's interface, and hands the work to `scheduling` in vLLM's scheduler and
to `worker` in each of its workers. Only it and `metrics` import vLLM at run time. The others just
read attributes of vLLM's objects, so they can be tested without it.

In this package a block is vLLM's unit of allocation: `block_size` tokens, in one or more pages.
"""


def __getattr__(name: str) -> type:
    """Imports the connector, and with it vLLM, only when vLLM asks for it by name."""
    if name == "KVCodecConnector":
        from kvcodec.integrations.vllm.connector import KVCodecConnector
        from kvcodec.integrations.vllm.logs import log_through_vllm
        from kvcodec.integrations.vllm.startup import prepare_engine

        log_through_vllm()
        prepare_engine()
        return KVCodecConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
