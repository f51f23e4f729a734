"""`python -m jaxcount.train`, the same as `jaxcount train`."""

import sys

from jaxcount.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
