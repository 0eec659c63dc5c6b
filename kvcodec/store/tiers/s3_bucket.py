"""The objects under one prefix of a bucket, through obstore. It knows nothing of entries."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeVar

import numpy as np

from kvcodec.errors import KVCodecError
from kvcodec.runtime.arrays import Bytes
from kvcodec.store.tiers.protocol import Allocate, batches
from kvcodec.store.tiers.s3_errors import RequestError, redacted
from kvcodec.store.tiers.s3_requests import PROGRESS_BYTES, Expect, Requests
from kvcodec.store.tiers.s3_url import Location, checked_endpoint

if TYPE_CHECKING:
    from obstore import GetResult, ObjectMeta
    from obstore.store import ClientConfig, RetryConfig, S3Config, S3Store

Item = TypeVar("Item")
Result = TypeVar("Result")
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_RETRIES, _FIRST_PAUSE, _MAX_PAUSE = 2, timedelta(milliseconds=10), timedelta(milliseconds=50)
_MAX_REQUEST_TIME = timedelta(hours=1)  # It only ends a thread whose request was given up.
_MIN_STEP_BYTES = 64 << 10  # Smaller steps of a download would keep Python busy.
_MAX_WHOLE_BYTES = 64 << 20  # obstore holds a copy of an object that it reads whole.
_BRIEF_TIMEOUTS = 1.25  # A brief request ends just after its caller would have given up on it.
_STREAMING_SECONDS = 300  # A link that was too slow for a whole object is taken to stay so.
_PAGE_OBJECTS, _PAGE_BYTES = 1000, 512 << 10  # a full page of a listing, and its XML
_DELETED_AT_ONCE = 100  # S3 takes 1,000 in a request, but needs seconds for them.
# 10,000 parts, which is S3's limit, hold 80 GiB.
_UPLOAD_PART_BYTES, _UPLOAD_PARTS_AT_ONCE = 8 << 20, 4
_CUT_SHORT = "the server's reply was cut short"  # It is no damage, since the object may be sound.
_PROBE = "probe"  # an object that never exists


class _Clients(NamedTuple):
    """obstore's time limits belong to a client, so each kind of request has its own."""

    brief: "S3Store"  # for requests that must end within about a timeout
    streaming: "S3Store"  # for those that need only make progress
    writing: "S3Store"

    @staticmethod
    def of(location: Location, timeout: float) -> "_Clients":
        limit = timedelta(seconds=timeout)
        longest = max(_MAX_REQUEST_TIME, limit)
        return _Clients(
            brief=_client(location, limit, {"timeout": limit * _BRIEF_TIMEOUTS}),
            streaming=_client(location, limit, {"timeout": longest, "read_timeout": limit}),
            # obstore would count all of an upload's time as one read.
            writing=_client(location, limit, {"timeout": longest}),
        )


def _client(location: Location, limit: timedelta, time_limits: "ClientConfig") -> "S3Store":
    try:
        from obstore.store import S3Store
    except ImportError:
        raise KVCodecError("an s3:// store needs obstore: pip install 'kvcodec[s3]'") from None

    config: S3Config = {"region": location.region} if location.region else {}
    variables = (name for name in _ENDPOINT_VARIABLES if os.environ.get(name))
    ambient = (checked_endpoint(name, os.environ[name]) for name in variables)
    if endpoint := location.endpoint or next(ambient, ""):
        config["aws_endpoint_url_s3"] = endpoint  # This one overrides all the variables.
    options: ClientConfig = {
        "allow_http": endpoint.startswith("http://"),
        "connect_timeout": limit,
        **time_limits,
    }
    retries: RetryConfig = {
        "max_retries": _RETRIES,
        "retry_timeout": limit / 2,
        "backoff": {"init_backoff": _FIRST_PAUSE, "max_backoff": _MAX_PAUSE},
    }
    make = partial(S3Store, config=config, client_options=options, retry_config=retries)
    try:
        return redacted(partial(make, location.bucket, prefix=location.prefix))
    except RequestError:
        raise KVCodecError(
            "the AWS_* variables are incomplete or invalid; AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY are set together"
        ) from None


class Bucket:
    """Makes each method's requests side by side. Any failure but an absent object is raised."""

    # obstore starts its threads once in a process, and a forked child waits for them in vain.
    _pid_with_threads: ClassVar[int | None] = None

    def __init__(self, location: Location, timeout: float) -> None:
        if Bucket._pid_with_threads not in (None, os.getpid()):
            raise KVCodecError(
                "s3:// cannot be used in a process that was forked after its parent used it; "
                "start processes with the spawn method, or fork before the first use"
            )
        self._open_clients: _Clients | None = _Clients.of(location, timeout)
        self._timeout, self._streams_until = timeout, -math.inf  # by the monotonic clock
        self._downloads, self._uploads = Requests(timeout), Requests(timeout)

    @property
    def is_failing(self) -> bool:
        """Whether the latest look-up, read or listing failed."""
        return self._downloads.is_failing

    @property
    def _clients(self) -> _Clients:
        if not (clients := self._open_clients):
            raise OSError("it is closed")
        Bucket._pid_with_threads = os.getpid()
        return clients

    def _download(
        self, request: Callable[[Item, Expect], Result], items: Sequence[Item]
    ) -> list[Result | None]:
        """Gives None for an object that is absent."""

        def unless_absent(item: Item, expect: Expect) -> Result | None:
            try:
                return request(item, expect)
            except RequestError as error:
                if error.means_absent:
                    return None
                raise

        return self._downloads.each(unless_absent, items)

    def sizes(self, names: Sequence[str]) -> list[int | None]:
        """Returns each object's size, or None if it is absent."""

        def size(name: str, expect: Expect) -> int:
            if name != names[0]:
                return redacted(partial(self._clients.brief.head, name))["size"]
            # Unlike HEAD, a GET is told why it fails, and whether the bucket is there at all.
            if (reply := self._get_range(name, range(1))) is None:
                return 0
            redacted(reply.bytes)  # Otherwise the connection could not be used again.
            return reply.meta["size"]

        return self._download(size, names)

    def _get_range(self, name: str, span: range) -> "GetResult | None":
        """Returns None if the object ends before the span."""
        try:
            get = partial(
                self._clients.streaming.get, name, options={"range": (span.start, span.stop)}
            )
            return redacted(get)
        except RequestError as error:
            if error.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return None
            raise

    def read_ranges(self, spans: Sequence[tuple[str, range]]) -> list[bytes | None]:
        """Returns what each object has of a span of bytes, or None if it is absent."""

        def read(item: tuple[str, range], expect: Expect) -> bytes:
            name, span = item
            if (reply := self._get_range(name, span)) is None:
                return b""
            buffer = np.empty(min(len(range(*reply.range)), len(span)), np.uint8)
            return bytes(self._receive(reply, buffer, expect))

        return self._download(read, spans)

    def read(
        self,
        names: Sequence[str],
        buffer_for: Allocate,
        finish: Callable[[str, memoryview], Result],
    ) -> list[Result | MemoryError | None]:
        """Fills a buffer from the start of each object. `buffer_for` is told the object's size.

        The thread that has filled one then calls `finish`, while other downloads go on.

        obstore streams while it holds the GIL, which limits a process to about 2 GB/s. Reading an
        object whole does not, but shows no progress, and so suits only a fast link.
        """

        def receive(name: str, expect: Expect, *, whole: bool) -> Result | MemoryError:
            client = self._clients.brief if whole else self._clients.streaming
            reply = redacted(partial(client.get, name))
            try:
                buffer = buffer_for(size := reply.meta["size"])
            except MemoryError as error:
                return error.with_traceback(None)
            if not whole or len(buffer) != size or size > _MAX_WHOLE_BYTES:
                return finish(name, self._receive(reply, buffer, expect))
            expect(size)
            if len(data := memoryview(redacted(reply.bytes))) != size:
                raise OSError(_CUT_SHORT)
            buffer[:] = np.frombuffer(data, np.uint8)
            return finish(name, buffer.data)

        def read(name: str, expect: Expect) -> Result | MemoryError:
            if (started := time.monotonic()) >= self._streams_until:
                try:
                    return receive(name, expect, whole=True)
                except RequestError:
                    if time.monotonic() - started < self._timeout:
                        raise
                self._streams_until = time.monotonic() + _STREAMING_SECONDS
                expect(0)
            return receive(name, expect, whole=False)

        return self._download(read, names)

    def _receive(self, reply: "GetResult", buffer: Bytes, expect: Expect) -> memoryview:
        step = max(PROGRESS_BYTES // max(len(self._downloads), 1), _MIN_STEP_BYTES)
        receive, done = partial(next, reply.stream(step), b""), 0
        while done < len(buffer):
            expect(min(step, len(buffer) - done))
            if not (part := redacted(receive)):
                raise OSError(_CUT_SHORT)
            count = min(len(part), len(buffer) - done)
            buffer[done : done + count] = np.frombuffer(part, np.uint8, count)
            done += count
        return buffer.data

    def listing(self, folder: str) -> Iterator["ObjectMeta"]:
        """Yields the objects under a folder, and holds one page of them at a time."""
        pages = self._clients.streaming.list(folder, chunk_size=_PAGE_OBJECTS)

        def next_page(_: None, expect: Expect) -> Sequence["ObjectMeta"]:
            expect(_PAGE_BYTES)
            return redacted(lambda: next(pages, []))

        while page := self._downloads.each(next_page, [None])[0]:
            yield from page

    def _upload(self, request: Callable[[Item, Expect], object], items: Sequence[Item]) -> None:
        """An upload shows no progress, so a small request tells a slow link from a hung server."""
        self._uploads.each(request, items, require_alive=partial(self.sizes, [_PROBE]))

    def require_writable(self) -> None:
        """Asks to replace an object that does not exist, which only a writer is told."""

        def replace(name: str, expect: Expect) -> None:
            redacted(partial(self._clients.writing.put, name, b"", mode={"e_tag": '"0"'}))

        try:
            self._upload(replace, [_PROBE])
        except RequestError as error:
            if not (error.means_absent or error.status == HTTPStatus.PRECONDITION_FAILED):
                raise

    def create(self, name: str, data: memoryview) -> None:
        """Writes an object, unless it exists or another writer is making it."""

        def create(name: str, expect: Expect) -> None:
            expect(len(data))
            try:
                redacted(partial(self._clients.writing.put, name, data, mode="create"))
            except RequestError as error:
                if error.status not in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.CONFLICT):
                    raise

        self._upload(create, [name])

    def write_in_parts(self, name: str, parts: Iterable[bytes]) -> None:
        """Adds or replaces an object of any size, which appears only once it is whole."""
        failures: list[OSError] = []

        def watched(expect: Expect) -> Iterator[bytes]:
            try:
                for part in parts:
                    expect(_UPLOAD_PART_BYTES * (_UPLOAD_PARTS_AT_ONCE + 1))
                    yield part
            except OSError as error:  # It is the source's, and would pass for obstore's.
                failures.append(error)
                raise

        def write(name: str, expect: Expect) -> None:
            put = partial(
                self._clients.writing.put, name, watched(expect), chunk_size=_UPLOAD_PART_BYTES
            )
            redacted(partial(put, max_concurrency=_UPLOAD_PARTS_AT_ONCE))

        try:
            self._upload(write, [name])
        except RequestError as error:
            raise (failures.pop() if failures else error) from None

    def remove(self, names: Sequence[str]) -> None:
        def remove(batch: list[str], expect: Expect) -> None:
            expect(len(batch) * PROGRESS_BYTES // 10)  # That allows a timeout for ten objects.
            redacted(partial(self._clients.writing.delete, batch))

        self._upload(remove, list(batches(names, _DELETED_AT_ONCE)))

    def close(self) -> None:
        self._open_clients = None
        self._downloads.close()
        self._uploads.close()
