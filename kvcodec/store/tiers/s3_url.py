"""Reads an s3:// URL. No message repeats a part of it, since a key may have been put there."""

import re
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote

from kvcodec.errors import KVCodecError

_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]{0,254}", re.ASCII)
_ENDPOINT = re.compile(
    r"https?://([\w.-]{1,253}|\[[0-9A-Fa-f:.]+\])(:(?P<port>\d{1,5}))?(/[\w.~/-]*)?", re.ASCII
)
_REGION = re.compile(r"[\w-]{1,64}", re.ASCII)
_MAX_PREFIX_BYTES = 900  # An object's name may have 1,024, of which an entry's own takes 77.
_NO_KEYS = "credentials go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, never in a url"


class Location(NamedTuple):
    """Where a tier's objects are. The AWS_* variables decide whatever is None."""

    bucket: str
    prefix: str
    endpoint: str | None
    region: str | None

    @staticmethod
    def of(url: SplitResult, query: list[tuple[str, str]]) -> "Location":
        options = dict(query)
        if not _BUCKET.fullmatch(url.netloc):
            raise KVCodecError(
                f"object storage's url is s3://bucket/prefix?endpoint=https://host:port; {_NO_KEYS}"
            )
        if options.keys() - {"endpoint", "region"}:
            raise KVCodecError(f"s3:// takes only the options endpoint and region; {_NO_KEYS}")
        endpoint, region = options.get("endpoint"), options.get("region")
        if region is not None and not _REGION.fullmatch(region):
            raise KVCodecError("region must be a name such as eu-west-1")
        if endpoint is not None:
            endpoint = checked_endpoint("endpoint", endpoint)
        return Location(url.netloc, _checked_prefix(url.path), endpoint, region)

    @property
    def name(self) -> str:
        """A URL that leads to the same objects."""
        place = f"s3://{self.bucket}/{quote(self.prefix)}".removesuffix("/")
        return f"{place}?endpoint={self.endpoint}" if self.endpoint else place


def checked_endpoint(name: str, endpoint: str) -> str:
    match = _ENDPOINT.fullmatch(endpoint)
    if not match or not 0 < int(match["port"] or 1) <= 0xFFFF:
        raise KVCodecError(f"{name} must be https://host:port or http://host:port; {_NO_KEYS}")
    return endpoint.rstrip("/")


def _checked_prefix(path: str) -> str:
    prefix = unquote(path, errors="surrogateescape").removeprefix("/").removesuffix("/")
    has_odd_part = prefix and {"", ".", ".."} & set(prefix.split("/"))
    if has_odd_part or not prefix.isprintable() or len(prefix.encode()) > _MAX_PREFIX_BYTES:
        raise KVCodecError(
            f"a prefix in a bucket is printable text of at most {_MAX_PREFIX_BYTES} bytes, in "
            "which no part between slashes is empty, `.` or `..`"
        )
    return prefix
