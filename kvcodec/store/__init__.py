"""A store of compressed prompt prefixes, found by their token ids."""
