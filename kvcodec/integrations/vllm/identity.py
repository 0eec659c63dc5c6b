"""What a stored cache depends on: the engine's weights and settings, and a request's inputs."""

import hashlib
import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError, brief
from kvcodec.rope.families import Family, Settings, if_it_slides
from kvcodec.runtime.arrays import Integers

logger = logging.getLogger("kvcodec.vllm")

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")
_FORMATS_READ_ELSEWHERE = ("dummy", "tensorizer")
_PICKLED_FORMATS = ("pt", "npcache")
_NAMES_IN_CONFIGS = ("_name_or_path", "_commit_hash", "transformers_version")
_ROPE_BY_LENGTH = ('"longrope"', '"su"', '"dynamic"')

_INTERLEAVED_IN_KEYS = (
    *("blt", "codegen", "cohere", "cohere2", "cohere2_moe", "deepseek_v2", "ernie4_5"),
    *("ernie4_5_moe", "glm", "glm4", "glm4v_text", "gptj", "helium", "llama4_text"),
)


class Prompt(NamedTuple):
    """What a request's chunks are stored under."""

    tokens: Integers
    salt: str

    def first(self, count: int) -> "Prompt":
        return Prompt(self.tokens[:count], self.salt)


def namespace_of(config: Any, version: str, cache: KVCache, weights: str | None) -> str:
    """`weights` is the user's own name for them, in place of a hash of their files.

    vLLM's `version` counts because its code for a model decides the order of a key's channels.
    """
    model, draft = config.model_config, config.speculative_config
    described = json.dumps(_unnamed(model.hf_config.to_dict()), sort_keys=True, default=str)
    multimodal = model.multimodal_config
    facts = [
        weights or _weights_of(model, config.load_config),
        described,
        (version, model.model_impl),
        model.dtype,
        model.quantization,
        model.quantization_config,
        model.max_model_len if any(kind in described for kind in _ROPE_BY_LENGTH) else None,
        multimodal and (multimodal.mm_processor_kwargs, multimodal.video_pruning_rate),
        draft and (draft.method, draft.model),  # its layers only sway how many drafts are accepted
        cache.layout(slots=1).to_json(),
    ]
    return "vllm-" + hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]


def family_in_keys(settings: Settings) -> Family:
    """How to read the RoPE that goes into the namespace, as part of the pages' layout.

    This reading is part of the store's format: to change it would turn sound entries into misses.
    It is wrong for some models, which does no harm, as chunks are not coded by it.
    """
    name = settings.get("model_type")
    defaults = {"rope_theta": 1e4} if name in ("codegen", "gptj") else {}
    family = Family(name in _INTERLEAVED_IN_KEYS, restate=lambda layer: {**defaults, **layer})
    return family._replace(has_rope=if_it_slides) if name in ("cohere2", "cohere2_moe") else family


class Prompts:
    """Gives requests their keys. A request whose inputs cannot be told apart gets none."""

    def __init__(self, media_are_hashed: bool) -> None:
        self.epoch = ""
        self._media_are_hashed = media_are_hashed
        self._adapters: dict[tuple[str, int], tuple[object, str | None]] = {}

    def of(self, request: Any) -> Prompt | None:
        if request.prompt_embeds is not None or request.resumable:
            return None
        if request.mm_features and not self._media_are_hashed:
            return None
        adapter = self._adapter(request.lora_request) if request.lora_request else ""
        if adapter is None:
            return None
        tokens = np.array(request.prompt_token_ids, np.int64)
        # Not in the salt, so that the text before an image is shared, and a chat may add images.
        for item in request.mm_features:
            span = tokens[item.mm_position.offset :][: item.mm_position.length]
            digest = hashlib.shake_256(span.tobytes() + json.dumps(item.identifier).encode())
            span[:] = np.frombuffer(digest.digest(span.nbytes), "<u8") >> 2 | 1 << 62
        return Prompt(tokens, json.dumps([self.epoch, adapter, request.cache_salt or ""]))

    def _adapter(self, lora: Any) -> str | None:
        """A hash of the adapter's files; None once they change, as either may be the one loaded."""
        name = (lora.lora_path, lora.lora_int_id)
        try:
            directory = _directory(lora.lora_path)
            files = [*_weight_files(directory), directory / "adapter_config.json"]
            state = [(path, path.stat().st_size, path.stat().st_ctime_ns) for path in files]
            if name not in self._adapters:
                self._adapters[name] = state, _digest(files)
            if state == self._adapters[name][0]:
                return self._adapters[name][1]
            reason = "its files changed while it was in use"
        except (OSError, KVCodecError) as error:
            reason = str(error)
        if self._adapters.get(name) != (None, None):
            logger.warning("adapter %s is not cached: %s", brief(lora.lora_name), reason)
        self._adapters[name] = None, None
        return None


def _weights_of(model: Any, loading: Any) -> str:
    try:
        if loading.load_format in _FORMATS_READ_ELSEWHERE:
            raise KVCodecError(f"the load format is {loading.load_format}")
        source = model.model_weights or model.model
        if Path(source).is_file():
            return _digest([Path(source)])
        directory = _directory(source, model.revision, loading.download_dir)
        return _digest(_weight_files(directory, loading.load_format not in _PICKLED_FORMATS))
    except (OSError, KeyError, ValueError) as error:
        raise KVCodecError(
            f'cannot hash the model\'s weights ({error}); set "weights" in '
            "kv_connector_extra_config to a name that changes whenever they do"
        ) from None


def _directory(source: str, revision: str | None = None, downloads: str | None = None) -> Path:
    """A local directory, or else the snapshot that was downloaded under that name."""
    if Path(source).expanduser().is_dir():
        return Path(source).expanduser()
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                source,
                revision=revision,
                cache_dir=downloads,
                allow_patterns=[],  # vLLM downloads only some of a snapshot's files
                local_files_only=True,
            )
        )
    except (OSError, ValueError):
        raise KVCodecError(f"{brief(source)} is not on this machine's disks") from None


def _weight_files(directory: Path, prefer_safetensors: bool = True) -> list[Path]:
    files = {path for path in directory.iterdir() if path.suffix in _WEIGHT_SUFFIXES}
    if (index := directory / "model.safetensors.index.json").exists():  # it may name subfolders
        files |= {directory / name for name in json.loads(index.read_text())["weight_map"].values()}
    if prefer_safetensors:
        files = {path for path in files if path.suffix == ".safetensors"} or files
    if not files:
        raise KVCodecError(f"there are no weights in {directory}")
    return sorted(files)


def _digest(files: Sequence[Path]) -> str:
    def of_file(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).digest()

    with ThreadPoolExecutor(8) as threads:
        return xxhash.xxh3_128_hexdigest(b"".join(threads.map(of_file, files)))


def _unnamed(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {str(k): _unnamed(v) for k, v in config.items() if k not in _NAMES_IN_CONFIGS}
