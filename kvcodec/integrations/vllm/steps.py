"""Notices when a forward pass of a worker has failed.

The pages of such a step were never written, and may still hold another request's cache. Yet vLLM
counts them as computed, and a worker in its own process goes on with the steps that are queued.
Whatever those compute from the pages is wrong too, so nothing may be saved from then on.
"""

import logging
import sys

logger = logging.getLogger("kvcodec.vllm")


class StepWatch:
    """One of vLLM's model runners calls its hooks while the exception passes. The other skips them.

    Attributes:
        all_sound: whether every forward pass so far has ended normally.
    """

    def __init__(self) -> None:
        self.all_sound, self._in_forward = True, False
        self._handled: BaseException | None = None  # An engine may be run from an `except` block.

    def begin(self) -> None:
        if self._in_forward:
            self._fail()
        self._in_forward, self._handled = True, sys.exception()

    def end_forward(self) -> None:
        """Call this from each hook that follows the forward pass. Only the first call counts."""
        if self._in_forward and sys.exception() is not self._handled:
            self._fail()
        self._in_forward, self._handled = False, None

    def _fail(self) -> None:
        if self.all_sound:
            logger.warning("a forward pass has failed, so this engine saves nothing more")
        self.all_sound = False
