"""Derives the store's keys from all that decides a cache's numbers.

The engine's weights and settings go into the namespace, and a request's inputs into its `Prompt`.
A change to what either hashes turns stored entries into misses.
"""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xxhash

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError, brief
from kvcodec.integrations.hf_identity import config_text
from kvcodec.rope.families import Family, Settings, if_it_slides
from kvcodec.runtime.arrays import Integers
from kvcodec.runtime.checkpoints import model_directory, weight_files
from kvcodec.store import TenantSalt

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig, VllmConfig
    from vllm.lora.request import LoRARequest
    from vllm.v1.request import Request

logger = logging.getLogger("kvcodec.vllm")

_FORMATS_READ_ELSEWHERE = ("dummy", "tensorizer")  # they do not load the model's own files
_PICKLED_FORMATS = ("pt", "npcache")  # with these, vLLM does not prefer safetensors files
_HASHING_THREADS = 8
# These fields of a config say where it came from, and change no number.
_IGNORED_IN_CONFIG = ("_name_or_path", "_commit_hash", "transformers_version")
# With these kinds of RoPE, the keys depend on the engine's `max_model_len`.
_ROPE_BY_LENGTH = ('"longrope"', '"su"', '"dynamic"')
# The ids that stand for an image's tokens have this bit, which no vocabulary reaches.
_MEDIA_BIT = 1 << 62
_HUB_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/[0-9a-f]{40}")

_INTERLEAVED_IN_NAMESPACE = (
    *("blt", "codegen", "cohere", "cohere2", "cohere2_moe", "deepseek_v2", "ernie4_5"),
    *("ernie4_5_moe", "glm", "glm4", "glm4v_text", "gptj", "helium", "llama4_text"),
)


class Prompt(NamedTuple):
    """The token ids and the salt that a request's chunks are stored under."""

    tokens: Integers
    salt: TenantSalt


def namespace_of(
    config: "VllmConfig",
    version: str,
    pages: KVCache,
    weights: str | None,
    exact_facts: Sequence[object] = (),
) -> str:
    """Hashes the engine's weights, its settings and the layout of its pages.

    `weights` is the user's own name for the weights, which replaces a hash of their files. vLLM's
    `version` counts because its code for a model decides the order of a key's channels.
    `exact_facts` describe the pages that are stored as they are.
    """
    model, draft = config.model_config, config.speculative_config
    described = config_text(model.hf_config, _IGNORED_IN_CONFIG)
    multimodal = model.multimodal_config
    facts = [
        weights or _weights_digest(model, config.load_config),
        described,
        (version, model.model_impl),
        model.dtype,
        model.quantization,
        model.quantization_config,
        model.max_model_len if any(kind in described for kind in _ROPE_BY_LENGTH) else None,
        multimodal and (multimodal.mm_processor_kwargs, multimodal.video_pruning_rate),
        # A draft model's weights are not hashed: its layers only sway how many drafts are accepted.
        draft and (draft.method, draft.model),
        pages.layout(slots=1).to_json(),
        *exact_facts,
    ]
    return "vllm-" + hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]


def name_of(model: "ModelConfig") -> str:
    """Returns the user's name for the model. Offline, vLLM has replaced a hub's name by a path."""
    snapshot = _HUB_SNAPSHOT.fullmatch(model.served_model_name)
    return snapshot[1].replace("--", "/") if snapshot else model.served_model_name


def family_in_namespace(settings: Settings) -> Family:
    """Returns how to read the RoPE that goes into the namespace, as part of the pages' layout.

    This reading is part of the store's format: to change it would turn sound entries into misses.
    It is wrong for some models, which does no harm, as chunks are not coded by it.
    """
    name = settings.get("model_type")
    defaults = {"rope_theta": 1e4} if name in ("codegen", "gptj") else {}
    interleaved = name in _INTERLEAVED_IN_NAMESPACE
    family = Family(interleaved=interleaved, restate=lambda layer: {**defaults, **layer})
    return family._replace(has_rope=if_it_slides) if name in ("cohere2", "cohere2_moe") else family


class Prompts:
    """Turns vLLM's requests into the `Prompt`s that they are stored under.

    Attributes:
        epoch: goes into every salt, so that a new value makes all earlier entries miss.
    """

    def __init__(self, *, media_are_hashed: bool) -> None:
        self.epoch = ""
        self._media_are_hashed = media_are_hashed
        # Both are by an adapter's number, as in vLLM. A digest of None marks one as refused.
        self._file_stamps: dict[int, object] = {}
        self._digests: dict[int, str | None] = {}

    def knows_adapter(self, lora: "LoRARequest") -> bool:
        """Tells whether it is sure which weights vLLM has under this adapter's number."""
        return self._adapter_digest(lora) is not None

    def why_bypassed(self, request: "Request") -> str | None:
        """Says why a request's inputs cannot be told from those of another, if that is so."""
        if request.prompt_embeds is not None:
            return "the prompt is given as embeddings"
        if request.resumable:
            return "the input is streamed"
        if request.mm_features and not self._media_are_hashed:
            return "vLLM does not hash images or sounds when both of its caches are off"
        if request.lora_request and not self.knows_adapter(request.lora_request):
            return "the adapter's files cannot be read, or have changed while the engine ran"
        return None

    def of(self, request: "Request") -> Prompt | None:
        """Returns None for a request that bypasses the store."""
        if self.why_bypassed(request):
            return None
        adapter = self._digests[request.lora_request.lora_int_id] if request.lora_request else ""
        tokens = np.array(request.prompt_token_ids, np.int64)
        # An image's hash replaces its own token ids and stays out of the salt. That way the text
        # before an image is shared, and a chat may add images.
        for item in request.mm_features:
            span = tokens[item.mm_position.offset :][: item.mm_position.length]
            digest = hashlib.shake_256(span.tobytes() + json.dumps(item.identifier).encode())
            span[:] = (np.frombuffer(digest.digest(span.nbytes), "<u8") >> 2) | _MEDIA_BIT
        salt = json.dumps([self.epoch, adapter, request.cache_salt or ""])
        return Prompt(tokens, TenantSalt(salt, tenant=request.cache_salt or None))

    def _adapter_digest(self, lora: "LoRARequest") -> str | None:
        """Hashes a LoRA adapter's files.

        Once they or their path change, the result is None for good, as vLLM may hold either.
        """
        name = lora.lora_int_id
        try:
            directory = model_directory(lora.lora_path)
            files = [*weight_files(directory), directory / "adapter_config.json"]
            stamps = [(path, path.stat().st_size, path.stat().st_ctime_ns) for path in files]
            if name not in self._digests:
                self._file_stamps[name], self._digests[name] = stamps, _digest(files)
            if stamps == self._file_stamps.get(name):
                return self._digests[name]
            reason = "its files, or their path, changed while its number was in use"
        except (OSError, KVCodecError) as error:
            reason = str(error)
        if self._digests.get(name, "") is not None:  # each adapter is reported once
            logger.warning("adapter %s is not cached: %s", brief(lora.lora_name), reason)
        self._digests[name] = None
        return None


def checkpoint_of(model: "ModelConfig", loading: "LoadConfig") -> Path:
    """Returns the file or the directory that vLLM loads the model from."""
    if loading.load_format in _FORMATS_READ_ELSEWHERE:
        raise KVCodecError(f"the load format is {loading.load_format}")
    source = model.model_weights or model.model
    if Path(source).is_file():
        return Path(source)
    return model_directory(source, model.revision, loading.download_dir)


def _weights_digest(model: "ModelConfig", loading: "LoadConfig") -> str:
    """Hashes the files that vLLM loads the model from."""
    try:
        if (checkpoint := checkpoint_of(model, loading)).is_file():
            return _digest([checkpoint])
        is_pickled = loading.load_format in _PICKLED_FORMATS
        return _digest(weight_files(checkpoint, prefer_safetensors=not is_pickled))
    except (OSError, KeyError, ValueError) as error:
        raise KVCodecError(
            f'cannot hash the model\'s weights ({error}); set "weights" in '
            "kv_connector_extra_config to a name that changes whenever they do"
        ) from None


def _digest(files: Sequence[Path]) -> str:
    def of_file(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).digest()

    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        return xxhash.xxh3_128_hexdigest(b"".join(threads.map(of_file, files)))
