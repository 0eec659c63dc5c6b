"""TKV1, the arithmetic-coded stream format of the Rust crate cram-codec (docs/formats/tkv1.md)."""

from kvcodec.tkv1.batch import Batch, Placement
from kvcodec.tkv1.decoder import decode
from kvcodec.tkv1.encoder import Encoder, encode, step_for_bpv
from kvcodec.tkv1.tables import LANE_WORDS

__all__ = ["LANE_WORDS", "Batch", "Encoder", "Placement", "decode", "encode", "step_for_bpv"]
