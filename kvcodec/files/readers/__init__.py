"""One module for each format that other programs save caches in. See `formats` for the seam."""
