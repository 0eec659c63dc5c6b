"""A state machine that holds the store against a dict of the prefixes that it should have."""

import logging
import os
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    initialize,
    invariant,
    multiple,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.stores import flip

from kvcodec import KVCache, PrefixStore
from kvcodec.runtime.arithmetic import ceil_div

SPAN = 4
DAMAGE = {"flip": flip, "cut": lambda path: os.truncate(path, 40), "delete": Path.unlink}

# Few kinds of chunk, so that prompts share prefixes, and have equal chunks in different places.
_chunks = st.lists(st.sampled_from([(1, 2, 3, 4), (1, 2, 3, 2**63 + 4)]), max_size=5)
new_prompts = st.builds(
    lambda chunks, rest: sum(chunks, ()) + (1,) * rest, _chunks, st.integers(0, 3)
)
salts = st.sampled_from([None, "a"])
tokens = st.integers(0, 24)
prompts = Bundle("prompts")  # a few for each run, so that most calls meet what is stored


def true_rows(ids, salt):
    """Returns `[keys or values, layers, heads, tokens, dim]`, where a row depends on its prefix."""
    rows = np.empty((2, 2, 1, len(ids), 8), np.float32)
    for t in range(len(ids)):
        seed = zlib.crc32(repr((salt, ids[: t + 1])).encode())
        rows[:, :, :, t] = np.random.default_rng(seed).standard_normal((2, 2, 1, 8))
    return rows


class StoreMachine(RuleBasedStateMachine):
    """`self.chunks[tier]` maps a chunk's salt and prefix to whether that tier's copy is sound."""

    def __init__(self, tiers):
        super().__init__()
        self.temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self.temporary.name)
        self.chunks = {tier: {} for tier in tiers}
        self.paths, self.first_written = {}, {}
        self.open()

    def open(self):
        urls = ["memory://" if tier == "memory" else self.folder for tier in self.chunks]
        self.store = PrefixStore(urls, "model", chunk_tokens=SPAN, lossless=True, threads=2)

    def teardown(self):
        self.store.close()
        self.temporary.cleanup()

    def names(self, ids, salt):
        return [(salt, ids[:end]) for end in range(SPAN, len(ids) + 1, SPAN)]

    def is_sound(self, name):
        return any(tier.get(name) for tier in self.chunks.values())

    def load(self, ids, salt, start, end):
        """Returns where a load should end. A load removes damage that it reads, and fills tiers."""
        names = self.names(ids, salt)[start // SPAN : ceil_div(end, SPAN)] if start < end else []
        memory, disk = self.chunks.get("memory", {}), self.chunks.get("disk", {})
        count = [*map(self.is_sound, names), False].index(False)
        for name in names:
            if name not in memory and disk.get(name) is False:
                del disk[name]
        for name in names[:count]:
            memory[name] = True
            disk.setdefault(name, True)
        return max(min((start // SPAN + count) * SPAN, end), start)

    @initialize(target=prompts, some=st.lists(new_prompts, min_size=1, max_size=2))
    def choose_prompts(self, some):
        return multiple(*some, (1, 2, 3, 4) * 3)

    @rule(ids=prompts, salt=salts, start=st.just(0) | tokens)
    def put(self, ids, salt, start):
        start, names = min(start, len(ids)), self.names(ids, salt)
        kept = [name for name in names if self.is_sound(name)]
        new = [name for name in names[ceil_div(start, SPAN) :] if name not in kept]
        cache = KVCache(*true_rows(ids, salt)[..., start:, :], start=start)
        assert self.store.put(ids, cache, salt=salt) == SPAN * len(new)
        for tier in self.chunks.values():
            for name in names:
                tier.pop(name, None)
            tier.update(dict.fromkeys(kept + new, True))
        self.store.flush()
        fresh = set(self.folder.glob("entries/*")) - set(self.paths.values())
        head_first = sorted(fresh, key=lambda path: -path.stat().st_mtime_ns)
        self.paths.update(zip([n for n in new if n not in self.paths], head_first, strict=False))

    @rule(ids=prompts, salt=salts, end=tokens)
    def lookup(self, ids, salt, end):
        end = min(end, len(ids))
        held = [any(n in tier for tier in self.chunks.values()) for n in self.names(ids, salt)]
        expected = min(SPAN * [*held, False].index(False), end)
        assert self.store.lookup(ids, salt=salt, end=end) == expected

    @rule(ids=prompts, salt=salts)
    def get(self, ids, salt):
        reached, hit = self.load(ids, salt, 0, len(ids)), self.store.get(ids, salt=salt)
        assert (hit.tokens if hit else 0) == reached
        if hit:
            assert np.array_equal([hit.keys, hit.values], true_rows(ids[:reached], salt))

    @rule(ids=prompts, salt=salts, span=st.tuples(tokens, tokens), paged=st.booleans())
    def get_into(self, ids, salt, span, paged):
        start, end = sorted(min(token, len(ids)) for token in span)
        reached = self.load(ids, salt, start, end)
        rows = np.arange(24)[::-1] if paged else np.arange(24)
        out, expected = np.zeros((2, 2, 2, 1, 24, 8), np.float32)
        expected[..., rows[start:reached], :] = true_rows(ids, salt)[..., start:reached, :]
        options = {"slots": rows if paged else None, "salt": salt, "start": start, "end": end}
        assert self.store.get_into(ids, *out[:, :, None], **options) == reached - start
        assert np.array_equal(out, expected)

    @precondition(lambda self: any(self.chunks.get("disk", {}).values()))
    @rule(data=st.data(), how=st.sampled_from(list(DAMAGE)))
    def damage(self, data, how):
        disk = self.chunks["disk"]
        name = data.draw(st.sampled_from([name for name, sound in disk.items() if sound]))
        DAMAGE[how](self.paths[name])
        disk[name] = False
        if how == "delete":
            del disk[name]

    @rule()
    def reopen(self):
        self.store.close()
        self.chunks.get("memory", {}).clear()
        self.open()

    @invariant()
    def has_the_files_that_it_should(self):
        self.store.flush()
        expected = {self.paths[name] for name in self.chunks.get("disk", {})}
        assert set(self.folder.glob("entries/*")) == expected
        for name, sound in self.chunks.get("disk", {}).items():
            data = self.paths[name].read_bytes()
            assert (data == self.first_written.setdefault(name, data)) == sound
        assert not self.store.stats().errors and not self.store.stats().dropped


@pytest.mark.parametrize("tiers", [["memory"], ["disk"], ["memory", "disk"]], ids=" and ".join)
def test_the_store_acts_like_a_dict(tiers, caplog):
    seeded = settings(
        max_examples=10,
        stateful_step_count=40,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: StoreMachine(tiers), settings=seeded)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
