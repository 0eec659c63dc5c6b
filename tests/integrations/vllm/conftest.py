import pytest
from support.vllm_engine import Engine


@pytest.fixture
def start(tmp_path):
    """Returns a function that starts stand-in engines, all on the same directories."""
    engines = []

    def start(**options):
        engines.append(Engine(tmp_path, **options))
        return engines[-1]

    yield start
    for engine in engines:
        for worker in engine.workers:
            worker.close()
