"""A KV connector that keeps vLLM's prompts in a `PrefixStore` (docs/engines.md).

Only `connector` imports vLLM; the other modules read its objects by their attributes.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name == "KVCodecConnector":
        from kvcodec.integrations.vllm.connector import KVCodecConnector

        return KVCodecConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
