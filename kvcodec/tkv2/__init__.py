"""TKV2, the parallel coder (docs/tkv2.md). It is used through `kvcodec.compress`."""
