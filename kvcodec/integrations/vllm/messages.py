"""What the connector's halves tell each other: `Jobs` go to the workers, and `Report`s come back.

Both are pickled in each step of an engine that has several workers, so they hold only what is new.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvcodec.integrations.vllm.identity import Prompt


class Lookup(NamedTuple):
    """Asks each worker how much of a prompt it has stored."""

    ticket: int  # a serial number, which pairs the answers with this look-up
    prompt: Prompt
    end: int  # the longest hit that would be of use


class Answer(NamedTuple):
    """Says how many leading tokens one worker has stored."""

    ticket: int
    tokens: int
    branch_point: int = 0  # how many have their keys and values stored, if a state is lacking there


class Load(NamedTuple):
    """Asks each worker to restore a prompt into vLLM's blocks, at positions `[start, end)`."""

    request_id: str
    prompt: Prompt
    blocks: list[list[int]]  # for each group, from position 0 on; for states, just the last one's
    start: int  # vLLM has the tokens before this, in blocks that other requests may share
    end: int


class Loaded(NamedTuple):
    """How a load ended. It restored everything unless one of the last two fields says otherwise."""

    request_id: str
    bad_blocks: list[int]  # vLLM must recompute from the first of these
    start_over: bool  # vLLM must recompute the whole request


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
    """What one or more workers have finished. Each worker adds its own item for a job."""

    answers: list[Answer] = field(default_factory=list)
    released: list[int] = field(default_factory=list)  # the saves that no longer read their blocks
    fingerprints: list[Fingerprint] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.answers) + len(self.released) + len(self.fingerprints)

    def __add__(self, other: "Report") -> "Report":
        return Report(
            self.answers + other.answers,
            self.released + other.released,
            self.fingerprints + other.fingerprints,
        )
