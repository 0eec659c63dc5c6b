"""A directory tier with numbered entries, and a way to act in the middle of its work."""

from kvcodec.store.entry import HEADER_BYTES, Entry
from kvcodec.store.tiers import disk
from kvcodec.store.tiers.protocol import PrefixUse, unpooled

ENTRY_BYTES = 4096 + 128  # A mark or a small chunk takes this much of a directory's budget.


def before_each(monkeypatch, owner, name, action):
    """Calls `action` with the arguments of each call to a function, before the function runs."""
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: (action(*a), function(*a, **k))[1])


def tier_in(folder, entries=None):
    return disk.DiskTier(folder, entries and entries * ENTRY_BYTES, timeout=10, create=True)


def key_of(number):
    return number.to_bytes(32, "big")


def write(tier, *numbers, use=None):
    """Writes a mark for each number. It takes `ENTRY_BYTES` of the budget."""
    return all(
        tier.write(key, Entry.made(key, unpooled(HEADER_BYTES)), use or PrefixUse([key]))
        for key in map(key_of, numbers)
    )


def numbers_in(folder):
    return sorted(int(path.stem, 16) for path in (folder / "entries").iterdir())
