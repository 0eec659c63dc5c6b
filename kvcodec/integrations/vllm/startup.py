"""What the connector does while vLLM reads its config, before it loads the model.

vLLM has no hook for this, and never shows the child of a `MultiConnector` its parent's settings.
It does ask this package for the connector's class, so the settings are read from the calls in
progress in its factory. If none are found there, they are checked once the connector is made.
"""

import inspect
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvcodec.integrations.vllm.settings import check_extra_config, check_failure_policy

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig

_FACTORY = "vllm.distributed.kv_transfer.kv_connector.factory"
_CALLED_FOR_THE_ENGINE = ("supports_hma_config", "create_connector")
# Without this, `vllm serve` kills its engine right after it has told it to stop.
_GRACE_VARIABLE, _GRACE_SECONDS = "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", "30"

_accepted: set[str] = set()  # vLLM asks for the class many times


def prepare_engine() -> None:
    """Refuses bad settings, and gives the engine time to write its saves when it shuts down."""
    own = next((config for _, config in _factory_calls()), None)
    if own is None:
        return
    if (given := repr(own.kv_connector_extra_config)) not in _accepted:
        check_extra_config(own.kv_connector_extra_config)
        _accepted.add(given)
    if (outermost := outermost_config()) is not None:
        check_failure_policy(own, outermost)
    os.environ.setdefault(_GRACE_VARIABLE, _GRACE_SECONDS)


def outermost_config() -> "KVTransferConfig | None":
    """Returns the engine's own `--kv-transfer-config`, if the calls in progress show it."""
    configs = [config for name, config in _factory_calls() if name in _CALLED_FOR_THE_ENGINE]
    return configs[-1] if configs else None


def _factory_calls() -> Iterator[tuple[str, "KVTransferConfig"]]:
    """Yields the name and the settings of each call in vLLM's factory, from the innermost out."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == _FACTORY and "kv_transfer_config" in frame.f_locals:
            yield frame.f_code.co_name, frame.f_locals["kv_transfer_config"]
        frame = frame.f_back
