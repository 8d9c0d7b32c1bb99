"""Score a run or a folder of predictions: the same as `hst-jax eval`."""

import sys

from hst_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
