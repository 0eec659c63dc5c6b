"""What an entry says of itself, so that a store can be listed and cleared without its models.

docs/formats/store.md has the bytes.
"""

import hashlib
import struct
from typing import NamedTuple

from kvcodec.container import checksum
from kvcodec.errors import KVCodecError, brief, damaged
from kvcodec.store.keys import Method, label

MAX_NAME_BYTES = 152
# The salt's tag, the model's id, the fields of a Method, and the model's name.
_FIELDS = struct.Struct(f"<16s8s8s16sd?xHI32s{MAX_NAME_BYTES}s")
_CHECKSUM_BYTES, _TAG_BYTES, _MODEL_ID_BYTES = 8, 16, 8
LABEL_BYTES = _CHECKSUM_BYTES + _FIELDS.size


class Model(NamedTuple):
    """Whose caches a store keeps. `id` stands for the namespace, and `name` is for people."""

    name: str
    id: str

    @staticmethod
    def of(namespace: object, name: object) -> "Model":
        if name is None:
            name = namespace if isinstance(namespace, str) else repr(namespace)
        if not isinstance(name, str):
            raise KVCodecError(f"model_name must be text, not {brief(name)}")
        digest = label("the namespace", ["model", namespace])
        return Model(stored_name(name), digest[:_MODEL_ID_BYTES].hex())


def stored_name(name: str) -> str:
    """Returns a name as a label holds it. A long one keeps its end, which tells paths apart."""
    data = name.replace("\0", " ").encode(errors="backslashreplace")
    if len(data) <= MAX_NAME_BYTES:
        return data.decode()
    start = hashlib.sha256(data).hexdigest()[:8] + "..."
    return start + data[len(start) - MAX_NAME_BYTES :].decode(errors="ignore")


def salt_tag(key: bytes, tenant: bytes) -> bytes:
    """Lets whoever knows a salt recognise its entries. No two of them have the same tag.

    Args:
        tenant: the salt's `keys.tenant_hash`.
    """
    return hashlib.sha256(b"x" + tenant + key).digest()[:_TAG_BYTES]


class Label(NamedTuple):
    """The label of one entry."""

    model: Model
    method: Method
    salt_tag: bytes

    def to_bytes(self, key: bytes) -> bytes:
        method = self.method
        fields = _FIELDS.pack(
            self.salt_tag,
            bytes.fromhex(self.model.id),
            method.codec.encode(),
            method.setting.encode(),
            method.value,
            method.mix,
            method.lane_ch or 0,
            method.chunk_tokens,
            (method.profile or "").encode(),
            self.model.name.encode(),
        )
        return _checksum(key, fields) + fields

    @staticmethod
    def parse(key: bytes, data: bytes) -> "Label":
        """A label has a checksum of its own, since it is read without the rest of its entry."""
        fields = data[_CHECKSUM_BYTES:]
        if len(data) != LABEL_BYTES or data[:_CHECKSUM_BYTES] != _checksum(key, fields):
            raise damaged("its label fails its checksum")
        tag, model_id, codec, setting, value, mix, lane_ch, chunk_tokens, profile, name = (
            _FIELDS.unpack(fields)
        )
        method = Method(
            codec=_text(codec),
            setting=_text(setting),
            value=True if _text(setting) == "lossless" else value,
            mix=mix,
            lane_ch=lane_ch or None,
            profile=_text(profile) or None,
            chunk_tokens=chunk_tokens,
        )
        return Label(Model(_text(name), model_id.hex()), method, tag)


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="replace")


def _checksum(key: bytes, fields: bytes) -> bytes:
    return checksum(key + fields).to_bytes(_CHECKSUM_BYTES, "little")
