"""Picks the coder for some options, or for some stored bytes."""

from kvcodec.coding.decoder import Decoder, Destination
from kvcodec.coding.options import CodingOptions, DecodingOptions, require_codec
from kvcodec.coding.placement import nowhere
from kvcodec.coding.protocols import Coder, ModelTransform, Transform
from kvcodec.coding.small_rows import SmallRows
from kvcodec.container import Header
from kvcodec.container.selection import Selection
from kvcodec.container.transforms import MixRecord
from kvcodec.errors import KVCodecError
from kvcodec.mixing.coder import MIXING
from kvcodec.mixing.decoding import BlockChecker
from kvcodec.runtime.threads import Progress
from kvcodec.tkv1 import coder as tkv1
from kvcodec.tkv2 import coder as tkv2

_CODERS: dict[str, Coder] = {"tkv2": tkv2, "tkv1": tkv1}


def coder_for_writing(options: CodingOptions) -> Coder:
    transform: Transform | None = options.profile or (MIXING if options.mix else None)
    return transform.coder() if transform else _CODERS[options.codec]


def coder_for_reading(header: Header, profile: ModelTransform | None) -> Coder:
    """`profile` is the caller's. It goes unused if the header names none."""
    require_codec(header.codec)
    if (record := header.transform) is None:
        return _CODERS[header.codec]
    if record.hash is None:
        return MIXING.coder()
    if profile and profile.hash == record.hash:
        return profile.coder()
    remedy = f"this one is {profile.hash}" if profile else "pass it with --profile, or as profile="
    raise KVCodecError(f"the cache was compressed with profile {record.hash}; {remedy}")


def check_streams(
    selection: Selection, options: DecodingOptions, progress: Progress | None
) -> None:
    """Checks and decodes all pieces of chunks that were coded alike. It needs no profile."""
    decoder: Decoder
    if isinstance(selection.headers[0].transform, MixRecord):
        decoder = BlockChecker(selection, options)
    else:
        for stored in selection.containers:
            for name, numbers in stored.header.side_pieces.items():
                for index in range(len(numbers)):
                    stored.side_piece(name, index, verify=True)
        # Their checksums have passed. Parsing them finds those that do not fit the shapes.
        SmallRows(selection, options._replace(verify=False)).table()
        selection = selection.coded(len(selection.layers))
        decoder = coder_for_reading(selection.headers[0], None).decoder(selection, options)
    decoder.run(Destination(nowhere(len(selection.arrays)), decode_only=True), progress)
    decoder.check()
