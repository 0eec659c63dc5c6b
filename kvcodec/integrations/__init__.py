"""Adapters for other libraries' caches. Each imports its library only when it is used."""
