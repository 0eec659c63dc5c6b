"""The bytes of a .kvc: prefix, header, index and checksummed pieces (docs/formats/container.md)."""

from kvcodec.container.header import EMPTY_TABLE, MAGIC, VERSION, Header, checksum
from kvcodec.container.reader import Container
from kvcodec.container.writer import Run, write

__all__ = ["EMPTY_TABLE", "MAGIC", "VERSION", "Container", "Header", "Run", "checksum", "write"]
