"""Runs LMCache's command line with the serde registered, as LMCache does not look for serdes."""

import sys

from lmcache.cli.main import main

import kvcodec.integrations.lmcache.plugin  # noqa: F401

sys.exit(main())
