"""Reads a model's config.json from a file, a folder or the Hugging Face hub."""

from pathlib import Path
from typing import Any

from kvcodec.errors import KVCodecError, brief
from kvcodec.rope import Rope
from kvcodec.runtime.inputs import MAX_INDEX_BYTES, first_bytes, read_whole
from kvcodec.runtime.json_limits import parse_json
from kvcodec.runtime.paths import StrPath, naming

# A model's config has at least one of these.
_KEYS = {"model_type", "text_config", "num_hidden_layers", "n_layer", "rope_theta", "head_dim"}


def read_config(path: StrPath) -> dict[str, Any]:
    """Parses a config.json, or that of a folder, and checks the RoPE that it describes."""
    file = Path(path) / "config.json" if Path(path).is_dir() else path
    if first_bytes(file, 4) == b"GGUF":
        raise KVCodecError(
            f"{path}: it is a GGUF; give the model's config.json, or let the keys tell"
        )
    text = read_whole(file, MAX_INDEX_BYTES)
    with naming(path):
        config = parse_json(text, "it")
        if not isinstance(config, dict) or _KEYS.isdisjoint(config):
            raise KVCodecError("it is JSON, but no model's config.json")
        Rope.from_config(config)
    return config


def config_of_model(name: str) -> dict[str, Any]:
    """Reads a local or hub model's config. Nothing else is fetched, and none of its code is run."""
    if Path(name).exists():
        return read_config(name)
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise KVCodecError(
            "fetching a model's config takes the `transformers` extra; or pass --config FILE"
        ) from None
    try:
        return read_config(hf_hub_download(name, "config.json"))
    except Exception as error:  # Its HTTP client's errors come through as they are.
        reason = str(error).strip().partition("\n")[0][:200]
        raise KVCodecError(
            f"cannot get the config of {brief(name)}: {reason}; or pass --config FILE"
        ) from None
