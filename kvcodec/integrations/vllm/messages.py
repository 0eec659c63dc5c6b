"""What the connector's halves tell each other: `Jobs` go to the workers, and `Report`s come back.

Both are pickled in each step of an engine that has several workers, so they hold only what is new.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvcodec.integrations.vllm.identity import Prompt
from kvcodec.store.explaining import Explanation, Reason
from kvcodec.store.series import Values
from kvcodec.store.sources import Sources


class Lookup(NamedTuple):
    """Asks each worker how much of a prompt it has stored."""

    ticket: int  # a serial number, which pairs the answers with this look-up
    prompt: Prompt
    end: int  # the longest hit that would be of use
    explain: bool = False


class Answer(NamedTuple):
    """Says how many leading tokens one worker has stored."""

    ticket: int
    tokens: int
    branch_point: int = 0  # how many have their keys and values stored, if a state is lacking there
    sources: Sources | None = None
    explanation: Explanation | None = None


class Load(NamedTuple):
    """Asks each worker to restore a prompt into vLLM's blocks, at positions `[start, end)`."""

    request_id: str
    prompt: Prompt
    blocks: list[list[int]]  # for each group, from position 0 on; for states, just the last one's
    start: int  # vLLM has the tokens before this, in blocks that other requests may share
    end: int
    ticket: int = 0  # a serial number, which pairs the outcomes with this load


class Loaded(NamedTuple):
    """How a load ended. It restored everything unless one of the last two fields says otherwise."""

    request_id: str
    bad_blocks: list[int]  # vLLM must recompute from the first of these
    start_over: bool  # vLLM must recompute the whole request


class Outcome(NamedTuple):
    """Says what one worker's load gave. vLLM passes a `Loaded` on only as blocks that are bad."""

    ticket: int
    restored: dict[str, int]  # the tokens that vLLM can use, by tier, nearest first
    fault: Reason | None  # why they are fewer than were asked for


class Save(NamedTuple):
    """Asks each worker to store the whole chunks in `[start, end)`, or with states all of that."""

    number: int
    prompt_number: int  # as in the `new_prompts` of this or an earlier step
    start: int
    end: int
    blocks: list[list[int]]  # for each group, as `Shard.view` takes them


class Fingerprint(NamedTuple):
    """Says whether one worker's weights have changed."""

    check: int  # the `weights_check` that it answers
    digest: str  # empty for the weights that the worker started with


@dataclass
class Jobs:
    """What the workers are to do in one step of the engine."""

    lookups: list[Lookup] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    # A long prompt is saved over many steps, so the workers keep its tokens meanwhile.
    new_prompts: dict[int, Prompt] = field(default_factory=dict)
    ended_prompts: list[int] = field(default_factory=list)
    weights_check: int | None = None  # asks each worker for a `Fingerprint`
    idle: bool = False  # neither this step nor the one before computes anything


@dataclass
class Report:
    """What one or more workers have finished. Each worker adds its own item for a job.

    Its length counts the results of jobs, and leaves out the last three fields, which are for the
    metrics. Those name each worker by its number.
    """

    answers: list[Answer] = field(default_factory=list)
    released: list[int] = field(default_factory=list)  # the saves that no longer read their blocks
    fingerprints: list[Fingerprint] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    snapshots: dict[int, Values] = field(default_factory=dict)  # of the workers' series
    unsettled: list[int] = field(default_factory=list)  # the workers with a newer snapshot to come

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __len__(self) -> int:
        return len(self.answers) + len(self.released) + len(self.fingerprints)

    def __add__(self, other: "Report") -> "Report":
        return Report(
            self.answers + other.answers,
            self.released + other.released,
            self.fingerprints + other.fingerprints,
            self.outcomes + other.outcomes,
            self.snapshots | other.snapshots,
            self.unsettled + other.unsettled,
        )
