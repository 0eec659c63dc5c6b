"""How much JSON may hold. Its size alone does not say: `[]` takes 3 bytes, and 64 once parsed."""

import json
import math
from collections.abc import Mapping
from typing import Any

from kvcodec.errors import KVCodecError

# Metadata. "Objects" are its strings, lists and dicts, which cost far more than numbers do.
MAX_METADATA_VALUES = 3_000_000  # more than 16 MiB of token ids
MAX_METADATA_OBJECTS = 400_000
# Any text. These leave room for the shapes and RoPE tables that a header has beside its metadata.
MAX_VALUES = 1 << 22
MAX_OBJECTS = 1 << 19

_MAX_INTEGER_BITS = 4096


def parse_json(text: str | bytes, what: str = "the cache's description") -> Any:
    """Parses JSON from a file, within the limits on memory and time. `what` names it in errors."""
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text), "surrogatepass")
        require_few_values(text)
        return json.loads(text)
    except KVCodecError:
        raise
    except (ValueError, RecursionError) as error:
        raise KVCodecError(f"{what} is not JSON ({error})") from None


def require_few_values(text: str) -> None:
    """Counts the punctuation outside strings, which is many times cheaper than parsing."""
    if len(text) <= MAX_OBJECTS:
        return
    text = text.replace("\\\\", "").replace('\\"', "")  # every quote that is left ends a string
    objects = text.count('"') // 2
    if objects <= MAX_OBJECTS:
        text = "".join(text.split('"')[::2])
        objects += text.count("[") + text.count("{")
    if objects > MAX_OBJECTS or text.count(",") > MAX_VALUES:
        raise KVCodecError(
            f"its JSON has too many commas and brackets: at most {MAX_VALUES:,} values are read, "
            f"and {MAX_OBJECTS:,} strings, lists and dicts"
        )


def copy_metadata(metadata: Mapping[str, Any], max_nesting: int) -> dict[str, Any]:
    """Returns a deep copy, if it is within the limits and JSON would give it back unchanged."""
    values = objects = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal values, objects
        if value is None or (isinstance(value, int) and value.bit_length() <= _MAX_INTEGER_BITS):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        objects += 1
        if isinstance(value, str):
            return value
        is_list = isinstance(value, list)
        if not (is_list or (isinstance(value, Mapping) and all(isinstance(k, str) for k in value))):
            raise KVCodecError(
                "metadata holds only strings, finite numbers, None, lists and dicts with string "
                f"keys, not this {type(value).__name__}"
            )
        if depth == max_nesting:
            raise KVCodecError(f"metadata may nest at most {max_nesting} deep")
        values += len(value)
        objects += 0 if is_list else len(value)
        require_room()
        if is_list and _are_plain_integers(value):
            return list(value)
        if is_list:
            return [copy(entry, depth + 1) for entry in value]
        return {key: copy(entry, depth + 1) for key, entry in value.items()}

    def require_room() -> None:
        if values > MAX_METADATA_VALUES or objects > MAX_METADATA_OBJECTS:
            raise KVCodecError(
                f"metadata may hold at most {MAX_METADATA_VALUES:,} values, and "
                f"{MAX_METADATA_OBJECTS:,} strings, lists and dicts"
            )

    copied = copy(metadata, 0)
    require_room()
    return copied


def _are_plain_integers(values: list[int]) -> bool:
    """Lets a prompt's token ids be copied without a call for each."""
    return set(map(type, values)) == {int} and max(map(int.bit_length, values)) <= _MAX_INTEGER_BITS
