"""A serde named "kvcodec" for LMCache's L2 storage (docs/engines.md).

Importing `plugin` registers the serde with LMCache. It hands the work to `objects`, which codes
LMCache's tensors, and to `heads`, which divides their rows. Those two do not need LMCache.
"""
