import pytest
from support import s3


@pytest.fixture(params=["memory", "disk"])
def url(request, tmp_path):
    return "memory://" if request.param == "memory" else tmp_path.as_uri()


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    """One S3 server for all tests, with its static keys set. Each test takes its own prefix."""
    if not s3.PROGRAM:
        pytest.skip(s3.MISSING)
    with s3.Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server
