"""Parses the sizes and durations that options and URLs give as text."""

import re

from kvcodec.errors import KVCodecError, brief, whole_number

_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BYTES |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def byte_count(name: str, value: object) -> int:
    """Returns the bytes that a number stands for, or text such as "20GB" or "1.5GiB"."""
    if isinstance(value, str):
        match = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]{1,9})?) ?([kmgt]i?|)b?", value.lower())
        if not match:
            raise KVCodecError(f"{name} takes a size such as 500MB or 20GiB, not {brief(value)}")
        value = round(float(match[1]) * _BYTES[match[2]])
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return whole_number(name, value, 0, 2**62)


def seconds(name: str, text: str) -> float:
    """Returns the seconds that text such as "90", "15m" or "7d" stands for."""
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([smhd]?)", text)):
        raise KVCodecError(f"{name} takes a time such as 90s, 15m, 12h or 7d, not {brief(text)}")
    return float(match[1]) * _SECONDS[match[2]]
