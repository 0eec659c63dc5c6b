"""Lists and removes a tier's entries by their labels, a page at a time, so memory stays flat."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import Literal, NamedTuple, TypeAlias

from kvcodec.errors import KVCodecError
from kvcodec.store import upkeep
from kvcodec.store.entry import label_in
from kvcodec.store.keys import Method, tenant_hash
from kvcodec.store.labels import Label, Model, salt_tag, stored_name
from kvcodec.store.tiers.protocol import Listed, SharedTier, batches

# Why an entry has no label. An "unlabelled" one is of version 1, and an "unknown" one of a later.
NoLabel: TypeAlias = Literal["unlabelled", "damaged", "unknown", "unreadable"]
Kind: TypeAlias = tuple[Model, Method] | NoLabel


class Item(NamedTuple):
    """An entry, and its label or the reason why it has none."""

    listed: Listed
    label: Label | NoLabel


@dataclass
class Totals:
    """Adds up entries. `size` is what they take of a budget, in bytes."""

    entries: int = 0
    size: int = 0
    used_ns: int = 0  # the latest use of any of them

    def add(self, listed: Listed) -> None:
        self.entries, self.size = self.entries + 1, self.size + listed.size
        self.used_ns = max(self.used_ns, listed.used_ns)


@dataclass
class Filter:
    """Picks entries. A labelled one must match one value in each of the lists that are given.

    Attributes:
        models: names or ids.
        settings: each is some of the options that `Method.options` names, with commas between.
        profiles: hashes, or None for entries without a profile.
        salts: for each, the values that it may have had in a store's calls.
        unlabelled: whether it also picks those whose label is missing or damaged.
    """

    models: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)
    profiles: list[str | None] = field(default_factory=list)
    salts: list[list[object]] = field(default_factory=list)
    unlabelled: bool = False

    def __post_init__(self) -> None:
        self._models = set(map(stored_name, self.models))
        self._settings = [_options_in(each) for each in self.settings]
        self._tenants = {(tenant_hash(v), n) for n, values in enumerate(self.salts) for v in values}

    @property
    def reads_labels(self) -> bool:
        return bool(self.models or self.settings or self.profiles or self.salts)

    @property
    def picks_all(self) -> bool:
        return not (self.reads_labels or self.unlabelled)

    def picks(self, item: Item) -> bool:
        if self.picks_all:
            return True
        if isinstance(item.label, str):
            return self.unlabelled and item.label in ("unlabelled", "damaged")
        model, method, _ = item.label
        return (
            self.reads_labels
            and (not self.models or not self._models.isdisjoint(model))
            and (not self.profiles or method.profile in self.profiles)
            and (not self.settings or any(s <= _options_in(method.options) for s in self._settings))
            and (not self.salts or bool(self.salts_of(item)))
        )

    def salts_of(self, item: Item) -> list[int]:
        """Returns where in `salts` the entry's own is."""
        if isinstance(item.label, str):
            return []
        key, tag = item.listed.key, item.label.salt_tag
        return [index for tenant, index in self._tenants if salt_tag(key, tenant) == tag]


def _options_in(text: str) -> set[tuple[str, str | float]]:
    """Parses text such as "bits=4, mix". A number may be written in any way."""
    options: set[tuple[str, str | float]] = set()
    for word in text.split(","):
        name, _, value = map(str.strip, word.partition("="))
        try:
            options.add((name, float(value)))
        except ValueError:
            options.add((name, value))
    return options


def pages(tier: SharedTier) -> Iterator[list[Item]]:
    """Yields all entries with their labels. One that is evicted meanwhile is left out."""
    for listed in batches(tier.listing(), upkeep.HEADER_BATCH):
        keys = [each.key for each in listed]
        headers = dict(zip(keys, tier.headers(keys), strict=True))
        if silent := [key for key in keys if headers[key] is None]:
            for key in silent:
                del headers[key]
            # One that is there now is unreadable, or else was evicted and stored again.
            if there := list(compress(silent, tier.holds(silent))):
                headers.update(zip(there, tier.headers(there), strict=True))
        yield [Item(e, _label(e.key, headers[e.key])) for e in listed if e.key in headers]


def _label(key: bytes, header: bytes | None) -> Label | NoLabel:
    if header is None:
        return "unreadable"
    try:
        return label_in(key, header) or "unlabelled"
    except KVCodecError as error:
        return upkeep.Fault.of(error).kind


def totals_by_kind(tier: SharedTier, chosen: Filter) -> dict[Kind, Totals]:
    """Adds up the entries of each model and method, and those without a label by the reason."""
    totals: dict[Kind, Totals] = {}
    for page in pages(tier):
        for listed, label in filter(chosen.picks, page):
            kind = label if isinstance(label, str) else (label.model, label.method)
            totals.setdefault(kind, Totals()).add(listed)
    return totals


class Removal(NamedTuple):
    """What was removed, and what stays.

    Attributes:
        undecided: counts the staying entries that may belong to the removed, but have no label.
        salts_found: the indices of the filter's salts that some removed entry had.
    """

    removed: Totals
    kept: Totals
    undecided: Counter[NoLabel]
    salts_found: set[int]


def remove(tier: SharedTier, chosen: Filter, *, dry_run: bool) -> Removal:
    removal = Removal(Totals(), Totals(), Counter(), set())
    for page in pages(tier):
        going = []
        for item in page:
            if chosen.picks(item):
                removal.salts_found.update(chosen.salts_of(item))
                going.append(item.listed)
                removal.removed.add(item.listed)
                continue
            removal.kept.add(item.listed)
            if isinstance(item.label, str):
                removal.undecided[item.label] += 1
        if not dry_run:
            upkeep.remove(tier, going)
    if not dry_run:
        tier.remove_leftovers()  # There may be some even if no entry is left.
    return removal
