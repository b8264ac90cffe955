"""`align train` as a script, for launchers that require a file path."""

import sys

from align.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
