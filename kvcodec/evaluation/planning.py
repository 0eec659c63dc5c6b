"""Settles all that `kvcodec eval` will feed a model, from its config and its tokenizer alone.

So a mistake is refused in seconds, and not after the weights have been downloaded and loaded.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from kvcodec.errors import KVCodecError
from kvcodec.evaluation.kinds import Kind
from kvcodec.evaluation.model import loading, max_positions
from kvcodec.evaluation.recall import Quiz, make_quizzes
from kvcodec.evaluation.tokenizer import Tokenizer
from kvcodec.evaluation.windows import Cutter, Window
from kvcodec.integrations import hf
from kvcodec.rope import Rope

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

DEFAULT_FACTS = 120
_MAX_NAMES = 5  # in one message


class Request(NamedTuple):
    """What the user asks to have measured."""

    model: str
    kinds: Sequence[Kind]
    contexts: Sequence[int]
    continuation: int
    windows: int  # the most, at each context
    facts: int | None = None  # None asks for `DEFAULT_FACTS` wherever a fact fits
    chat: bool = False
    profile_layers: int | None = None  # None if there is no profile


class Trial(NamedTuple):
    """What is fed to the model for one length of context."""

    context: int
    windows: list[Window]
    quizzes: list[Quiz]
    left_out: list[str]  # each says what will not be measured, and why


def plan(request: Request) -> list[Trial]:
    """Returns a trial for each context, from the shortest to the longest."""
    with loading(request.model) as transformers:
        config = transformers.AutoConfig.from_pretrained(request.model)
    contexts = sorted(set(request.contexts))
    _require_fits(request, config, contexts[-1])
    with loading(request.model) as transformers:
        tokenizer = Tokenizer(transformers.AutoTokenizer.from_pretrained(request.model))
    if request.chat and contexts[0] <= (frame := tokenizer.chat([""]).shape[1]):
        raise KVCodecError(f"the chat template alone takes {frame} tokens; raise --context")
    return [_trial(request, tokenizer, context, max_positions(config)) for context in contexts]


def _require_fits(request: Request, config: "PreTrainedConfig", context: int) -> None:
    """Refuses a model whose cache cannot be made, or cannot be compressed, at this length."""
    positions = max_positions(config)
    if context + request.continuation > positions:
        remedy = f"--context to {positions - request.continuation}"
        if request.continuation >= positions:
            remedy = "--continuation"
        raise KVCodecError(
            f"{request.model} has {positions} positions, too few for {context} + "
            f"{request.continuation} tokens; lower {remedy}"
        )
    Rope.from_config(config, tokens=context)
    if not (layers := hf.attention_layers(hf.import_transformers().DynamicCache(config=config))):
        raise KVCodecError(f"{request.model} has no attention layer, so nothing of it is lossy")
    if request.profile_layers not in (None, len(layers)):
        raise KVCodecError(
            f"the profile is for {request.profile_layers} layers, but {request.model} caches "
            f"{len(layers)}; calibrate one for this model"
        )


def _trial(request: Request, tokenizer: Tokenizer, context: int, positions: int) -> Trial:
    cutter = Cutter(tokenizer, context, request.continuation, request.windows, request.chat)
    windows = cutter.windows(request.kinds)
    if not windows:
        raise KVCodecError(f"no text has the {cutter.tokens} tokens of a window; give a longer one")
    left_out = _kinds_left_out(request.kinds, windows, cutter)

    facts = DEFAULT_FACTS if request.facts is None else request.facts
    quizzes = make_quizzes(tokenizer, context, positions, facts, request.chat)
    if facts and not quizzes:
        reason = "a fact must fit both in the context and in the model's positions after it"
        if request.facts:
            raise KVCodecError(f"--facts does not go with --context {context}: {reason}")
        left_out.append(f"no facts are asked for, since {reason}")
    return Trial(context, windows, quizzes, left_out)


def _kinds_left_out(kinds: Sequence[Kind], windows: list[Window], cutter: Cutter) -> list[str]:
    """Says which kinds got no window, and refuses that for those that were asked for by name."""
    names, measured = [kind.name for kind in kinds], {window.kind for window in windows}
    # Kinds take turns, so if none got a second window, those after the last one had no turn.
    ran_out = len(windows) == len(measured) == cutter.max_windows
    turns = names.index(windows[-1].kind) + 1 if ran_out else len(kinds)
    reasons = {
        f"no text has the {cutter.tokens} tokens of a window; give a longer one": kinds[:turns],
        f"there are more kinds than windows; raise --windows to {len(kinds)}": kinds[turns:],
    }
    notes = []
    for reason, candidates in reasons.items():
        missing = [kind for kind in candidates if kind.name not in measured]
        if required := [kind for kind in missing if kind.required]:
            raise KVCodecError(f"cannot measure {_listed(required)}: {reason}")
        if missing:
            notes.append(f"left out {_listed(missing)}: {reason}")
    return notes


def _listed(kinds: list[Kind]) -> str:
    more = f" and {len(kinds) - _MAX_NAMES} more" if len(kinds) > _MAX_NAMES else ""
    return ", ".join(kind.name for kind in kinds[:_MAX_NAMES]) + more
