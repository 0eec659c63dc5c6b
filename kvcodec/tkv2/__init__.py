"""TKV2, the parallel coder (docs/formats/tkv2.md). It is used through `kvcodec.compress`."""
