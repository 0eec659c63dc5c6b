"""Each kind of tier that outlives a process, with direct access to its entries' bytes."""

import contextlib
import uuid

import pytest

from kvcodec.store.stored_profiles import open_for_upkeep
from support import servers

KINDS = ["directory", "server", "s3"]


class Place:
    """A new, empty tier. `write` replaces an entry's bytes, whatever they are."""

    def __init__(self, kind, request, lastly):
        name = uuid.uuid4().hex
        folder = request.getfixturevalue("tmp_path") / name
        if kind == "directory":
            self.url = folder.as_uri()
            self._path = lambda key: folder / f"entries/{key.hex()}.kvs"
            self.write = lambda key, data: self._path(key).write_bytes(data)
        elif kind == "server":
            if not servers.PROGRAM:
                pytest.skip(servers.MISSING)
            self.server = lastly.enter_context(servers.Server(folder))
            self.url = self.server.url
            self.write = lambda key, data: self.server.client.set(f"kvcodec:{key.hex()}", data)
        else:
            seaweed = request.getfixturevalue("seaweed")
            self.url, client = seaweed.url(name), seaweed.client(name)
            self.write = lambda key, data: client.put(f"entries/{key.hex()}.kvs", data)

    def contents(self):
        """Maps each entry's key to its bytes."""
        with contextlib.closing(open_for_upkeep(self.url)) as tier:
            keys = [each.key for each in tier.listing()]
            read = (getattr(each, "data", each) for each in tier.read(keys))
            return dict(zip(keys, map(bytes, read), strict=True))


@pytest.fixture
def new_place(request):
    with contextlib.ExitStack() as lastly:
        yield lambda kind: Place(kind, request, lastly)


@pytest.fixture(params=KINDS)
def place(request, new_place):
    return new_place(request.param)
