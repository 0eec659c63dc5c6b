import pytest


@pytest.fixture(params=["memory", "disk"])
def url(request, tmp_path):
    return "memory://" if request.param == "memory" else tmp_path.as_uri()
