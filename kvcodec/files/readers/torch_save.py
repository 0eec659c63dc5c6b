"""Caches that `torch.save` wrote: zip files with a pickle, and an entry for each storage.

The pickle is only read, to learn where the tensors lie. It is restored as it was, so the classes
that it names are not needed, and their versions do not matter.
"""

import re

from kvcodec.errors import KVCodecError, brief
from kvcodec.files import tensor_dicts, torch_pickles
from kvcodec.files.contents import Contents, Hints
from kvcodec.files.regions import Region
from kvcodec.files.zips import Entry
from kvcodec.layout import MAX_START, MAX_TOKENS, STATES
from kvcodec.rope.layers import one_if_alike
from kvcodec.runtime.arrays import Bytes

PICKLE = "data.pkl"
_MAX_REUSE = 512  # how many bytes of tensors a byte of the file may serve, as in an expanded batch
_CACHES = "transformers.cache_utils"
_SEEN = "cumulative_length"  # the attribute in which a layer counts the tokens that it has seen
_SEEN_BY_WINDOW = "cumulative_length_int"  # A static window's other count stops when it is full.
_WINDOW = "sliding_window"
_KNOWN_LAYER = re.compile(
    r"((Dynamic|Static)(SlidingWindow)?|Dummy|LinearAttention(And(Full|SlidingWindow)Attention)?)Layer"
)
_STATE = re.compile(r"(?:.*\.)?(layers\.[0-9]+\.(?:conv|recurrent)_states\.[0-9]+)")


def read(data: Bytes, entries: list[Entry], hints: Hints) -> Contents | None:
    """Reads the cache in a zip file. It returns None if torch did not write that."""
    by_name = {entry.name.partition("/")[2]: entry for entry in entries}  # All are in one folder.
    if not (pickle := next((e for e in entries if e.name.partition("/")[2] == PICKLE), None)):
        return None
    if (order := by_name.get("byteorder")) and data[order.offset] != ord("l"):
        raise KVCodecError("a big-endian machine saved it; load it with torch and save it again")
    text = data[pickle.offset : pickle.offset + pickle.size]
    tree = torch_pickles.read(text, by_name, {_SEEN, _SEEN_BY_WINDOW, _WINDOW})
    regions = {name: tensor.region for name, tensor in tree.tensors.items()}
    contents = Contents("torch.save", data)
    has_states = any(
        m == _CACHES and name.startswith("LinearAttention") for m, name in tree.classes
    )
    has_all = not has_states or (
        not (hints.keys or hints.values) and _take_states(contents, regions)
    )
    tensor_dicts.fill(contents, regions, {}, hints, nested=True)
    if not has_all:
        contents.caveat = "its recurrent states cannot be matched with its keys and values"
    claimed = sum(part.nbytes for layer in contents.layers for part in layer.keys + layer.values)
    claimed += sum(array.nbytes for array in contents.exact)
    if claimed > _MAX_REUSE * len(data):
        raise KVCodecError(f"its tensors claim over {_MAX_REUSE} times the bytes that it has")
    for module, name in sorted(tree.classes):
        is_other_layer = name.endswith("Layer") and not _KNOWN_LAYER.fullmatch(name)
        if module == _CACHES and ("Quant" in name or is_other_layer):
            contents.caveat = f"a {brief(name)} has more to it than keys and values"
    own = [name for module, name in tree.classes if module != _CACHES and name.endswith("Cache")]
    if own:  # A hybrid model's own class, for one, has recurrent states too.
        contents.doubts.append(f"a {brief(min(own))} may have more to it than keys and values")
    whole = _apply_lengths(contents, tree)
    contents.exclusive = _larger_storages(tree, whole)
    if contents.exclusive:
        contents.reading += "; rows outside its views are kept only by --lossless"
    return contents


def _take_states(contents: Contents, regions: dict[str, Region | None]) -> bool:
    """Moves the recurrent states into the contents. Returns False unless they are one cache's."""
    names = {name: match[1] for name in regions if (match := _STATE.fullmatch(name))}
    found = {state: region for name, state in names.items() if (region := regions[name])}
    if not names or len(found) < len(names):
        return False
    for state, region in found.items():
        contents.add_exact(STATES, state, region)
    for name in names:
        del regions[name]
    return True


def _apply_lengths(contents: Contents, tree: torch_pickles.Tree) -> set[str]:
    """Sets the start and size of each window, and cuts off the unused rows of each static layer.

    The first holds fewer tokens than it has seen, and the second more. This returns the names of
    the tensors that are in the cache as a whole.
    """
    starts, are_sound = [], True
    windows: list[int | None] = []
    whole: set[str] = set()
    for index, match in enumerate(contents.tensor_names):
        owner, rows = match.keys.removesuffix("keys"), contents.layers[index].keys[0].tokens
        seen = tree.integers.get(owner + _SEEN, rows)
        if (counter := tree.tensors.get(owner + _SEEN)) and counter.region:
            seen = counter.region.integer(contents.data)
        seen = tree.integers.get(owner + _SEEN_BY_WINDOW, seen)
        if not 0 <= seen <= MAX_START:
            raise KVCodecError(f"{brief(owner + _SEEN)} is not a count of tokens")
        if seen < rows:
            contents.layers[index], contents.stacks = contents.layers[index].rows([(0, seen)]), []
        else:
            whole.update(name for name in match if name)
        starts.append(max(seen - rows, 0))
        windows.append(tree.integers.get(owner + _WINDOW))
        if (size := windows[-1]) is not None:  # A pruned window's rows are not the last tokens'.
            are_sound &= 0 < size <= MAX_TOKENS and rows >= min(seen, size - 1)
    contents.set_starts(starts)
    if are_sound:
        contents.attributes = contents.attributes._replace(window=one_if_alike(windows))
    return whole


def _larger_storages(tree: torch_pickles.Tree, names: set[str]) -> list[tuple[int, int]]:
    """Finds the bytes of the storages that only these tensors refer to, and that they do not fill.

    `torch.save` writes all of a view's storage, so a window comes with the rows that it has left.
    """
    used = {tree.tensors[name].storage: tree.tensors[name].region for name in names}
    ranges = []
    for entry, references in tree.storages.items():
        regions = [region for each in references if (region := used.get(each))]
        if len(regions) == len(references) and sum(each.nbytes for each in regions) < entry.size:
            ranges.append((entry.offset, entry.offset + entry.size))
    return sorted(ranges)
