"""Train a model: the same as `hst-jax train`."""

import sys

from hst_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
