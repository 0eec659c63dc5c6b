"""Sends kvcodec's log lines through vLLM's logger, which gives them a level and a time."""

import copy
import logging


class _ToVllm(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        target = logging.getLogger("vllm")
        if target.isEnabledFor(record.levelno):
            record = copy.copy(record)
            if not str(record.msg).startswith("kvcodec"):  # vLLM's format has no logger's name.
                record.msg = f"kvcodec: {record.msg}"
            target.handle(record)


_HANDLER = _ToVllm()


def log_through_vllm() -> None:
    """Does nothing if the user's own configuration gives the logger `kvcodec` a handler."""
    root = logging.getLogger("kvcodec")
    if any(handler is not _HANDLER for handler in root.handlers):
        root.removeHandler(_HANDLER)
        return
    root.addHandler(_HANDLER)
    root.propagate = False
    root.setLevel(logging.getLogger("vllm").getEffectiveLevel())
    # By default, a configuration file turns off the loggers that it does not name.
    for name in ("kvcodec", "kvcodec.store", "kvcodec.vllm"):
        logging.getLogger(name).disabled = False
