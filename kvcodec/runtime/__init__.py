"""C and CUDA loading, streams, pinned memory, threads and files. Nothing here knows of caches."""
