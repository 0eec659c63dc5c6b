"""A serde named "kvcodec" for LMCache's L2 storage (docs/engines.md).

`objects` and `heads` need no LMCache. Importing `plugin` registers the serde.
"""
