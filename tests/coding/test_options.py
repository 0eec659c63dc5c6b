"""`CodingOptions`, and the calls that take it or its fields."""

import dataclasses
import inspect

import pytest

import kvcodec
from kvcodec import CodingOptions, KVCodecError
from kvcodec.coding.options import CodingKeywords

FIELDS = {field.name: field.default for field in dataclasses.fields(CodingOptions)}


def test_help_shows_every_option_of_compress_with_its_default():
    parameters = inspect.signature(kvcodec.compress).parameters
    assert {name: parameters[name].default for name in FIELDS} == FIELDS
    assert all(f"{name}: " in kvcodec.compress.__doc__ for name in parameters.keys() - {"cache"})
    assert CodingKeywords.__annotations__.keys() == FIELDS.keys()


@pytest.mark.parametrize(
    "keywords", [{}, {"lossless": True}, {"bits": 5}, {"codec": "tkv1", "lane_ch": 8, "error": 0.2}]
)
def test_the_object_and_the_keywords_give_the_same_bytes(keywords, small):
    options, data = CodingOptions(**keywords), kvcodec.compress(small, **keywords)
    out = bytearray(kvcodec.max_size(small, options))
    assert len(out) == kvcodec.max_size(small, **keywords)
    assert kvcodec.compress(small, options) == data
    assert out[: kvcodec.compress_into(out, small, options=options)] == data


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"codec": "zip"}, "unknown"),
        ({"error": 0.1, "lossless": True}, "exclude each other"),
        ({"bits": -1}, "positive"),
        ({"kl": 0.01}, "only a profile"),
        ({"profile": "a.profile"}, "cannot read a.profile"),
        ({"profile": 7}, "a Profile or its file's path"),
        ({"lane_ch": 8}, "tkv1 only"),
        ({"codec": "tkv1", "lane_ch": 130}, "from 2 to 128"),
        ({"codec": "tkv1", "lossless": True}, "no lossless mode"),
        ({"threads": 0}, "threads"),
    ],
)
def test_a_wrong_option_is_refused_without_a_cache(keywords, cause):
    with pytest.raises(KVCodecError, match=cause):
        CodingOptions(**keywords)


def test_options_cannot_be_changed_or_overridden(small):
    options = CodingOptions(lossless=True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.lossless = False
    for keyword in ({"error": 0.1}, {"kl": 0.1}, {"lane_ch": 16}):
        with pytest.raises(KVCodecError, match="not both"):
            kvcodec.compress(small, options, **keyword)
    assert CodingOptions(**dataclasses.asdict(options)) == options
    with pytest.raises(KVCodecError, match="must be a CodingOptions"):
        kvcodec.compress(small, {"error": 0.1})
    assert dataclasses.replace(options, lossless=False, bits=3).setting == ("bits", 3)
