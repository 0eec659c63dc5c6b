"""Each module here reads one format of other programs. `formats` says how to add one."""
