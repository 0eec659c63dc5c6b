"""`load` and `save`, which move a cache between memory and a file of any known type.

Importing the readers would slow every start-up, so these calls import them when they run.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from kvcodec.cache import KVCache
from kvcodec.codec import decompress
from kvcodec.codec.compression import Compression, Options
from kvcodec.coding.outputs import FileOutput
from kvcodec.container import MAGIC, Container
from kvcodec.container.origin import require_no_caveat
from kvcodec.errors import KVCodecError
from kvcodec.runtime.atomic import atomic_file, protect_inputs
from kvcodec.runtime.paths import StrPath, naming

if TYPE_CHECKING:
    import torch


def load(
    path: StrPath,
    *,
    keys: str | None = None,
    values: str | None = None,
    axes: str | None = None,
    heads: int | None = None,
    **options: Any,
) -> "KVCache[torch.Tensor]":
    """Reads a cache of torch tensors from any known type of file, whatever its name.

    A reading that is in doubt gives a warning. A .kvc takes the options of `decompress` instead.

    Args:
        keys, values: patterns such as "k_*", where the tensors' names do not tell.
        axes: the axes of a tensor in the file, such as "batch,tokens,heads,dim".
        heads: the number of heads, where the file has them on one axis with their channels.
    """
    from kvcodec.files import formats, geometry
    from kvcodec.files.contents import Hints
    from kvcodec.runtime.workspace import Workspace

    hints = Hints(keys, values, axes)
    with Workspace() as workspace:
        # As a Path, "-" is just a name. A .kvc needs no reader.
        data = workspace.input(Path(path), lambda x: x.startswith(MAGIC) or formats.reader_for(x))
        with naming(path):
            if data[: len(MAGIC)].tobytes() == MAGIC:
                if hints != Hints() or heads is not None:
                    raise KVCodecError("keys, values, axes and heads do not apply to .kvc files")
                if origin := Container(data).header.origin:
                    require_no_caveat(origin.caveat)
                return decompress(data, **options)
            _refuse_options(options)
            contents = formats.read(data, workspace, hints, heads)
            require_no_caveat(contents.caveat)
            contents = contents.staged(workspace)
            if contents.merged_heads:
                contents = geometry.settle(contents, "auto").applied(contents)
            cache = contents.cache(copy=True)
    for doubt in contents.doubts:
        warnings.warn(f"{path}: {doubt}", stacklevel=2)
    return cache


def save(
    cache: KVCache, path: StrPath, *, overwrite: bool = True, **options: Unpack[Options]
) -> None:
    """Writes a cache in the type that the name ends in. The file appears whole or not at all.

    A .kvc is compressed, by default with loss, and takes the options of `compress`.
    """
    from kvcodec.files.formats import WRITERS, suffix_of

    if (suffix := suffix_of(path)) not in ("kvc", *WRITERS):
        raise KVCodecError(f"the name {path} must end in .kvc, .safetensors, .npz or .npy")
    if suffix != "kvc":
        _refuse_options(options)
    if not isinstance(cache, KVCache):
        raise KVCodecError(f"expected a KVCache, not {type(cache).__name__}")
    protect_inputs(path, options.get("profile"))
    with atomic_file(path, overwrite=overwrite) as file:
        if suffix == "kvc":
            Compression(cache, **options).write(FileOutput(file))
        else:
            WRITERS[suffix](cache, file)


def _refuse_options(options: Mapping[str, object]) -> None:
    if options:
        raise KVCodecError(f"{next(iter(options))} applies to .kvc files only")
