"""What the tiers' URLs mean, and the order in which the memory tier evicts."""

import pytest
from support.stores import opened

from kvcodec import KVCodecError
from kvcodec.store.entry import HEADER_BYTES, Entry
from kvcodec.store.tiers import memory, open_tier
from kvcodec.store.tiers.protocol import PrefixUse, unpooled
from kvcodec.store.tiers.server_socket import Tls


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("a#b", "a#b"),
        ("a%20b%3F", "a b?"),
        ("a b+c\td", "a b+c\td"),
        ("[a]:b@c;d=100%", "[a]:b@c;d=100%"),
        ("é%C3%A9%FF\udcff", "éé\udcff\udcff"),
    ],
    ids=ascii,
)
def test_a_directorys_url_may_hold_any_character(tmp_path, written, meant):
    tier = open_tier(f"file://{tmp_path}/{written}?max_bytes=1.5+kB", None, timeout=1)
    assert (tmp_path / meant / "entries").is_dir() and tier.usage().budget == 1500


@pytest.mark.parametrize(
    ("url", "name", "seeds", "options"),
    [
        ("redis://localhost/", "redis://localhost", [("localhost", 6379)], {"db": 0}),
        (
            "valkeys://kv:p@ss#[w]:+%2F℀@127.0.0.1:1,[::1]:2,[::1]/3?ssl_check_hostname=False",
            "valkeys://127.0.0.1:1,[::1]:2,[::1]/3",
            [("127.0.0.1", 1), ("::1", 2), ("::1", 6379)],
            {
                "username": "kv",
                "password": "p@ss#[w]:+/℀",
                "db": 3,
                "tls": Tls(check_hostname=False),
            },
        ),
        (
            "redis://:@127.0.0.1:1?ttl=1h",
            "redis://127.0.0.1:1",
            [("127.0.0.1", 1)],
            {"username": "", "password": "", "tls": None},
        ),
    ],
    ids=["bare", "everything", "empty credentials"],
)
def test_a_servers_url_is_parsed(monkeypatch, url, name, seeds, options):
    made = []
    monkeypatch.setattr("kvcodec.store.tiers.server.Nodes", lambda *given: made.append(given))
    assert open_tier(url, None, timeout=1).name == name
    ((parsed_seeds, _, parsed_options),) = made
    assert parsed_seeds == seeds and options.items() <= parsed_options._asdict().items()


@pytest.mark.parametrize(
    "rest",
    [
        *("user:secret", ":secret@", ":secret@[secret]", ":secret@[::1", ":secret@[::1]secret"),
        *("localhost:", "localhost:0", "localhost,", "local host", "localhost/secret"),
        *("localhost/1/2", "localhost/123456", "localhost#secret", "localhost:1/secret@localhost"),
    ],
)
def test_a_malformed_servers_url_is_refused_without_being_shown(rest):
    with pytest.raises(KVCodecError, match="host:port") as caught:
        opened(f"redis://{rest}")
    assert "secret" not in str(caught.value) and not caught.value.__context__


class Letters:
    """A memory tier with room for `room` entries, in which a prefix is a string of letters."""

    def __init__(self, room):
        self.entry = Entry.made(b"", unpooled(HEADER_BYTES))
        self.tier = memory.MemoryTier(room * memory._cost(self.entry))

    def use(self, prefix):
        access = PrefixUse([letter.encode() for letter in prefix])
        self.tier.touch(access)
        return access

    def write(self, access, letters):
        return [self.tier.write(letter.encode(), self.entry, access) for letter in letters]

    def eviction_order(self, letters):
        """Evicts the `letters` one by one, and returns them in the order in which they went."""
        gone = ""
        for number in range(len(letters)):
            self.write(self.use(str(number)), str(number))
            held = self.tier.holds([letter.encode() for letter in letters])
            gone += "".join(
                x for x, h in zip(letters, held, strict=True) if not h and x not in gone
            )
        return gone


def test_memory_evicts_tails_first_although_writes_are_interleaved():
    tier = Letters(room=6)
    first, second = tier.use("abc"), tier.use("xyz")
    for one, other in zip("abc", "xyz", strict=True):
        tier.write(first, one)
        tier.write(second, other)
    assert tier.eviction_order("abcxyz") == "cbazyx"


def test_memory_evicts_a_repaired_prefix_from_its_tail_and_after_older_ones():
    tier = Letters(room=7)
    tier.write(tier.use("abcd"), "ac")
    tier.write(tier.use("xy"), "xy")
    tier.write(tier.use("abcd"), "bd")
    tier.write(tier.use("ae"), "e")
    assert tier.eviction_order("abcdexy") == "yxdcbea"


def test_memory_spares_the_prefix_that_it_writes_although_others_were_used_since():
    tier = Letters(room=3)
    tier.write(tier.use("a"), "a")
    tier.write(tier.use("xy"), "xy")
    queued = tier.use("abcd")
    tier.use("xy")
    assert tier.write(queued, "bcd") == [True, True, False]
    assert tier.eviction_order("abc") == "cba"


def test_memory_makes_room_for_a_prefix_although_a_load_came_between_its_writes():
    tier = Letters(room=3)
    tier.write(tier.use("x"), "x")
    access = tier.use("abc")
    tier.write(access, "a")
    tier.use("x")
    assert tier.write(access, "bc") == [True, True]
    assert tier.eviction_order("abc") == "cba"
