import os
import uuid

import pytest
from support import s3
from support.shared_tiers import new_place, place  # noqa: F401


@pytest.fixture(params=["memory", "disk"])
def url(request, tmp_path):
    return "memory://" if request.param == "memory" else tmp_path.as_uri()


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    """One S3 server for all tests, with its static keys set. Each test takes its own prefix.

    Other processes may share it, so a test that kills a server starts a `Seaweed` of its own.
    """
    if port := os.environ.get(s3.PORT_VARIABLE):
        with s3.static_keys():
            (endpoint := s3.Endpoint(int(port))).wait_for_writes()
            yield endpoint
    elif s3.PROGRAM:
        with s3.Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
            yield server
    else:
        pytest.skip(s3.MISSING)


@pytest.fixture
def bucket(seaweed):
    with s3.gateway_to(seaweed.port) as gateway:
        yield s3.Prefix(seaweed, uuid.uuid4().hex, gateway)
