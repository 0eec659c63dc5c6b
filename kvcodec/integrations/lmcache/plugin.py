"""Registers the serde with LMCache, and adds a file adapter for objects whose sizes vary."""

import asyncio
import contextlib
from typing import Any

import torch
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.l2_adapters.fs_l2_adapter import FSL2Adapter, FSL2AdapterConfig
from lmcache.v1.distributed.serde import (
    AsyncSerdeProcessor,
    Deserializer,
    Serializer,
    register_serde_factory,
)
from lmcache.v1.memory_management import MemoryObj

from kvcodec.integrations.lmcache.objects import ObjectCoder, name_of


class Serde(ObjectCoder, Serializer, Deserializer):  # type: ignore[misc]
    """Implements both of LMCache's serde interfaces in terms of `ObjectCoder`'s methods."""

    def estimate_serialized_size(self, layout_desc: MemoryLayoutDesc) -> int:
        return self.reserved_size(layout_desc.shapes, layout_desc.dtypes)

    def serialize(self, src: MemoryObj, dst: MemoryObj, key: ObjectKey) -> int:
        return self.encode(_groups(src), dst.tensor, name_of(key))

    def deserialize(self, src: MemoryObj, dst: MemoryObj, key: ObjectKey) -> None:
        self.decode(src.tensor, _groups(dst), name_of(key))


class FileAdapter(FSL2Adapter):  # type: ignore[misc]
    """Works as LMCache's "fs" adapter does, but a file may be shorter than the serde's estimate."""

    def __init__(self, params: dict[str, object], **_: object) -> None:
        super().__init__(FSL2AdapterConfig.from_dict(params))

    async def _execute_load(
        self, keys: list[ObjectKey], objects: list[MemoryObj], task_id: int
    ) -> None:
        for key, buffer in zip(keys, objects, strict=True):
            # Only a serde's buffer is flat bytes. Any other short file is damaged, and must miss.
            if buffer.get_dtypes() == [torch.uint8] and len(buffer.get_shapes()[0]) == 1:
                with contextlib.suppress(OSError):  # the read will report it
                    size = (await asyncio.to_thread(self._key_to_path(key).stat)).st_size
                    buffer.set_used_size(min(size, buffer.get_size()))
        await super()._execute_load(keys, objects, task_id)


def _groups(memory: MemoryObj) -> list[torch.Tensor]:
    return [memory.get_tensor(index) for index in range(len(memory.get_shapes()))]


def _processor(settings: dict[str, Any]) -> AsyncSerdeProcessor:
    serde = Serde(settings)
    return AsyncSerdeProcessor(serializer=serde, deserializer=serde, max_workers=serde.workers)


register_serde_factory("kvcodec", _processor)
