"""A serde named "kvcodec" for LMCache's L2 storage (docs/engines.md).

`objects` codes the tensors and needs no LMCache. Importing `plugin` registers the serde.
"""
