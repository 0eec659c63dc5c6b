"""What coders and transforms share: their protocols, options, sources and destinations."""
