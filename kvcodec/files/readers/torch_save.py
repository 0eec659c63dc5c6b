"""Caches that `torch.save` wrote.

The pickle is only read, to learn where the tensors lie. It is restored as it was, so the classes
that it names are not needed, and their versions do not matter.
"""

import re

from kvcodec.errors import KVCodecError, brief
from kvcodec.files import tensor_dicts, torch_pickles
from kvcodec.files.contents import Contents, Hints, Layer
from kvcodec.files.name_matching import Match
from kvcodec.files.torch_pickles import Tree
from kvcodec.files.zips import Entry
from kvcodec.layout import MAX_START
from kvcodec.rope.layers import one_if_alike
from kvcodec.runtime.arrays import Bytes

_MAX_REUSE = 512  # how many bytes of tensors a byte of the file may serve, as in an expanded batch
_CACHES = "transformers.cache_utils"
_SEEN = "cumulative_length"
_SEEN_BY_WINDOW = "cumulative_length_int"  # a static window's other count stops when it is full
_PLAIN_LAYER = re.compile(r"((Dynamic|Static)(SlidingWindow)?|Dummy)Layer")


def pickle_of(entries: list[Entry]) -> Entry | None:
    return next((entry for entry in entries if entry.name.partition("/")[2] == "data.pkl"), None)


def read(data: Bytes, entries: list[Entry], pickle: Entry, hints: Hints) -> Contents:
    by_name = {entry.name.partition("/")[2]: entry for entry in entries}
    if (order := by_name.get("byteorder")) and data[order.offset] != ord("l"):
        raise KVCodecError("a big-endian machine saved it; load it with torch and save it again")
    text = data[pickle.offset : pickle.offset + pickle.size]
    tree = torch_pickles.read(text, by_name, {_SEEN, _SEEN_BY_WINDOW})
    regions = {name: tensor.region for name, tensor in tree.tensors.items()}
    contents, sources = tensor_dicts.read("torch.save", data, regions, {}, hints, nested=True)
    claimed = (part.nbytes for layer in contents.layers for each in layer for part in each or ())
    if sum(claimed) > _MAX_REUSE * len(data):
        raise KVCodecError(f"its tensors claim over {_MAX_REUSE} times the bytes that it has")
    for module, name in sorted(tree.classes):
        is_other_layer = name.endswith("Layer") and not _PLAIN_LAYER.fullmatch(name)
        if module == _CACHES and ("Quant" in name or is_other_layer):
            contents.caveat = f"a {brief(name)} has more to it than keys and values"
    own = [name for module, name in tree.classes if module != _CACHES and name.endswith("Cache")]
    if own:  # such as a hybrid model's, with its recurrent states
        contents.doubts.append(f"a {brief(min(own))} may have more to it than keys and values")
    whole = _apply_lengths(contents, sources, tree)
    contents.exclusive = _larger_storages(tree, whole)
    if contents.exclusive:
        contents.reading += "; rows outside its views are kept only by --lossless"
    return contents


def _apply_lengths(contents: Contents, sources: list[Match], tree: Tree) -> set[str]:
    """A sliding window holds fewer tokens than it has seen, and a static layer more.

    This sets the first one's start and cuts off the second one's unused rows. It returns the names
    of the tensors that are in the cache as a whole.
    """
    starts = []
    whole: set[str] = set()
    for index, (layer, match) in enumerate(zip(contents.layers, sources, strict=True)):
        owner, rows = match.keys.removesuffix("keys"), layer.keys[0].tokens
        seen = tree.integers.get(owner + _SEEN, rows)
        if (counter := tree.tensors.get(owner + _SEEN)) and counter.region:
            seen = counter.region.integer(contents.data)
        seen = tree.integers.get(owner + _SEEN_BY_WINDOW, seen)
        if not 0 <= seen <= MAX_START:
            raise KVCodecError(f"{brief(owner + _SEEN)} is not a count of tokens")
        if seen < rows:
            keys, values = (tuple(part.rows(0, seen) for part in each or ()) for each in layer)
            contents.layers[index], contents.stacks = Layer(keys, values or None), []
        else:
            whole.update(name for name in match if name)
        starts.append(max(seen - rows, 0))
    contents.attributes = contents.attributes._replace(start=one_if_alike(starts))
    return whole


def _larger_storages(tree: Tree, names: set[str]) -> list[tuple[int, int]]:
    """Where the storages lie that only these tensors refer to, and that they do not fill.

    `torch.save` writes all of a view's storage, so a window comes with the rows that it has left.
    """
    used = {tree.tensors[name].storage: tree.tensors[name].region for name in names}
    ranges = []
    for entry, references in tree.storages.items():
        regions = [region for each in references if (region := used.get(each))]
        if len(regions) == len(references) and sum(each.nbytes for each in regions) < entry.size:
            ranges.append((entry.offset, entry.offset + entry.size))
    return sorted(ranges)
