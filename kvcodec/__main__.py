import sys

from kvcodec.cli import main

sys.exit(main())
