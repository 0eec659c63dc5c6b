"""Says which tier gives which tokens of a hit."""

from collections import Counter
from dataclasses import dataclass, field

from kvcodec.store.entry import Entry


@dataclass
class Sources:
    """Maps the position at which each entry of a hit ends to the name of its tier.

    `{256: "memory://", 512: "memory://", 768: "file:///kv"}` has 512 tokens in memory, and the next
    256 in a directory.
    """

    ends: dict[int, str] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        """Where the last entry ends."""
        return max(self.ends, default=0)

    def note(self, entry: Entry, tier: str) -> None:
        """Adds an entry that was decoded. States yield to the tokens that end where they do."""
        if stored := entry.container:
            layout = stored.header.layout
            if layout.tokens or layout.start not in self.ends:
                self.ends[layout.start + layout.tokens] = tier

    def by_tier(self, start: int, end: int) -> dict[str, int]:
        """Splits positions `[start, end)` among the tiers.

        A token counts for the first entry that ends after it. So the tokens that have left every
        window, and are in no entry, are counted too.
        """
        tokens: Counter[str] = Counter()
        for entry_end, tier in sorted(self.ends.items()):
            if (reached := min(entry_end, end)) > start:
                tokens[tier] += reached - start
                start = reached
        return dict(tokens)
