"""Registers the serde with LMCache, and adds a file adapter for objects whose sizes vary."""

import asyncio
import contextlib
from typing import Any

import torch
from lmcache.v1.distributed.l2_adapters.fs_l2_adapter import FSL2Adapter, FSL2AdapterConfig
from lmcache.v1.distributed.serde import (
    AsyncSerdeProcessor,
    Deserializer,
    Serializer,
    register_serde_factory,
)

from kvcodec.integrations.lmcache.objects import ObjectCoder, name_of


class Serde(Serializer, Deserializer):  # type: ignore[misc]
    def __init__(self, coder: ObjectCoder) -> None:
        self._coder = coder

    def estimate_serialized_size(self, layout_desc: Any) -> int:
        return self._coder.room(layout_desc.shapes, layout_desc.dtypes)

    def serialize(self, src: Any, dst: Any, key: Any) -> int:
        return self._coder.encode(_groups(src), dst.tensor, name_of(key))

    def deserialize(self, src: Any, dst: Any, key: Any) -> None:
        self._coder.decode(src.tensor, _groups(dst), name_of(key))


class FileAdapter(FSL2Adapter):  # type: ignore[misc]
    """LMCache's "fs" adapter, except that a file may be shorter than the serde's estimate."""

    def __init__(self, params: dict[str, Any], **_: Any) -> None:
        super().__init__(FSL2AdapterConfig.from_dict(params))

    async def _execute_load(self, keys: list[Any], objects: list[Any], task_id: int) -> None:
        for key, buffer in zip(keys, objects, strict=True):
            # Without a serde, a short file is a damaged one and has to stay a miss.
            if buffer.get_dtypes() == [torch.uint8] and len(buffer.get_shapes()[0]) == 1:
                with contextlib.suppress(OSError):  # the read will report it
                    size = (await asyncio.to_thread(self._key_to_path(key).stat)).st_size
                    buffer.set_used_size(min(size, buffer.get_size()))
        await super()._execute_load(keys, objects, task_id)


def _groups(memory: Any) -> list[torch.Tensor]:
    return [memory.get_tensor(index) for index in range(len(memory.get_shapes()))]


def _processor(options: dict[str, Any]) -> Any:
    coder = ObjectCoder(options)
    return AsyncSerdeProcessor(Serde(coder), Serde(coder), max_workers=coder.workers)


register_serde_factory("kvcodec", _processor)
