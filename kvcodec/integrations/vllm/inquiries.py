"""Tells a request why it missed, if its `kv_transfer_params` have `"kvcodec_explain": true`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvcodec.integrations.vllm.identity import Prompts
from kvcodec.integrations.vllm.messages import Answer, Outcome
from kvcodec.integrations.vllm.settings import ConnectorSettings
from kvcodec.store import Explanation

if TYPE_CHECKING:
    from vllm.v1.request import Request

_QUESTION, _REPLY = "kvcodec_explain", "kvcodec_explanation"
_LOOKUP_FAILED = Explanation("unreachable", 0, "the look-up failed; the engine's log says why")


@dataclass
class _Inquiry:
    explanation: Explanation
    vllm_tokens: int  # those in vLLM's own cache
    restored_tokens: int = 0
    is_open: bool = True  # until vLLM schedules the request, after which its own saves would count
    awaits_load: bool = False


class Inquiries:
    """Follows the requests that have asked, from their first look-up to their end."""

    def __init__(self, settings: ConnectorSettings, prompts: Prompts) -> None:
        self._settings, self._prompts = settings, prompts
        self._inquiries: dict[str, _Inquiry] = {}

    def is_open(self, request: "Request") -> bool:
        """Tells whether the request's next look-up is to be explained."""
        given = request.kv_transfer_params  # A client may send anything here.
        if not (
            self._settings.explains and isinstance(given, dict) and given.get(_QUESTION) is True
        ):
            return False
        inquiry = self._inquiries.get(request.request_id)
        return inquiry is None or inquiry.is_open

    def note_skipped(self, request: "Request", held: int) -> None:
        """Explains a request that the connector does not look up."""
        if self.is_open(request):
            self._inquiries[request.request_id] = _Inquiry(self._why_skipped(request, held), held)

    def note_answers(self, request: "Request", held: int, answers: Sequence[Answer]) -> None:
        """Takes the explanation of the worker whose hit is the shortest."""
        if self.is_open(request):
            explanation = min(answers, key=lambda answer: answer.tokens).explanation
            self._inquiries[request.request_id] = _Inquiry(explanation or _LOOKUP_FAILED, held)

    def note_scheduled(self, request_id: str, *, found: int, to_load: int) -> None:
        """vLLM is `to_load` some of the tokens that were `found` beyond its own, or none."""
        if (inquiry := self._inquiries.get(request_id)) and inquiry.is_open:
            inquiry.is_open, inquiry.awaits_load = False, to_load > 0
            if found > 0 and not to_load:
                tokens = inquiry.explanation.tokens
                detail = (
                    f"the store has {tokens:,} tokens, but vLLM took another connector's hit, or "
                    "reads no cache for this kind of request"
                )
                inquiry.explanation = Explanation("bypassed", tokens, detail)

    def note_load(self, request_id: str, outcome: Outcome) -> None:
        """A look-up reads no entry, so only the load finds damage."""
        if (inquiry := self._inquiries.get(request_id)) and inquiry.awaits_load:
            inquiry.restored_tokens = sum(outcome.restored.values())
            inquiry.awaits_load = not inquiry.restored_tokens  # A shorter hit may be tried.
            if outcome.fault:
                tokens = inquiry.explanation.tokens
                detail = f"the look-up found {tokens:,} tokens, but not all of them could be loaded"
                inquiry.explanation = Explanation(outcome.fault, tokens, detail)

    def take_reply(self, request: "Request") -> dict[str, object] | None:
        """Returns the `kv_transfer_params` for the response of a request that has ended."""
        if (inquiry := self._inquiries.pop(request.request_id, None)) is None:
            return None
        # A MultiConnector stops the engine if two of its children reply under the same key.
        request.kvcodec_replies = number = getattr(request, "kvcodec_replies", 0) + 1
        counts = {"vllm_tokens": inquiry.vllm_tokens, "restored_tokens": inquiry.restored_tokens}
        key = _REPLY if number == 1 else f"{_REPLY}_{number}"
        return {key: inquiry.explanation.to_dict() | counts}

    def _why_skipped(self, request: "Request", held: int) -> Explanation:
        settings, tokens = self._settings, request.num_prompt_tokens
        if not settings.loads:
            return Explanation(
                "bypassed", 0, "this engine only saves, as its kv_role is kv_producer"
            )
        if reason := self._prompts.why_bypassed(request):
            return Explanation("bypassed", 0, reason)
        if not settings.useful_hit(tokens):
            return Explanation("too short", 0, f"no hit fits in a prompt of length {tokens:,}")
        detail = (
            f"vLLM's own cache has {held:,} of the {tokens:,} tokens, so the store was not asked"
        )
        return Explanation("bypassed", 0, detail)
