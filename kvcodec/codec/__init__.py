"""`compress`, `decompress` and `plan` (calls.py): they pick a coder and a device, and run them."""

from kvcodec.codec.calls import *  # noqa: F403
