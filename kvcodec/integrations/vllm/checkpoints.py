"""Decides at which lengths of one request the states are stored, and has vLLM keep them there."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from kvcodec.integrations.vllm.settings import ConnectorSettings

if TYPE_CHECKING:
    from vllm.v1.request import Request

Offer = tuple[int, int, int]  # vLLM's own: a group's number, a block's id, and the length


class Checkpoints:
    """The lengths within a prompt at which its states are worth their size.

    Those are its last block boundary, where it branches off from a stored prompt, and the multiples
    of `state_interval`. vLLM has a recurrent state only where a step of the prefill ends. It ends
    one at the last boundary by itself, and at the request's `shared_prefix_boundary`.
    """

    def __init__(self, settings: ConnectorSettings, request: "Request") -> None:
        self._settings, self._request = settings, request
        self._last = settings.longest_hit(request.num_prompt_tokens)
        interval = settings.state_interval
        self._wanted = set(range(interval, self._last, interval)) if interval else set()
        self._hit = 0

    def note_match(self, hit: int, branch_point: int) -> None:
        """Call it each time that vLLM has matched the prompt, which resets its boundary."""
        branch_point -= branch_point % self._settings.alignment
        self._hit = hit
        self._wanted |= {branch_point, self._request.shared_prefix_boundary}
        self.steer(hit)

    def steer(self, computed: int) -> None:
        """Has the prefill pause at the next wanted length."""
        if following := min((each for each in self._wanted if each > computed), default=0):
            self._request.shared_prefix_boundary = following

    def reached(
        self, computed: int, end: int, offers: Sequence[Offer]
    ) -> dict[int, dict[int, int]]:
        """Maps the lengths to store after a step to each recurrent group's block there.

        Args:
            computed, end: the request's length before the step, and after it.
            offers: the states that vLLM has just offered, whose blocks are valid after the step.
        """
        recurrent = {group.number for group in self._settings.groups if group.is_recurrent}
        if not recurrent:  # A packed window can be had at any length that the step passes.
            passed = (n for n in {*self._wanted, self._last} if computed < n <= end)
            return {length: {} for length in self._worthwhile(passed)}
        offered: dict[int, dict[int, int]] = {}
        for number, block, length in offers:
            offered.setdefault(length, {})[number] = block
        whole = (n for n, blocks in offered.items() if n <= end and recurrent <= blocks.keys())
        return {length: offered[length] for length in self._worthwhile(whole)}

    def _worthwhile(self, lengths: Iterable[int]) -> list[int]:
        # With speculative decoding, vLLM's last state lies a block earlier.
        earliest_last = self._last - self._settings.alignment * self._settings.speculates
        return sorted(
            length
            for length in lengths
            if self._hit < length <= self._request.num_prompt_tokens
            and length % self._settings.alignment == 0
            and (length in self._wanted or length >= earliest_last)
        )
