"""The values of vLLM's `--kv-cache-dtype` that ask for kvcodec's pages."""

from kvcodec.attention import PagedCache

# Each value, with the format of `PagedCache` that it stands for.
CACHE_DTYPES = {"kvcodec": PagedCache.DEFAULT_FORMAT} | {
    f"kvcodec_{format}": format for format in PagedCache.FORMATS
}
