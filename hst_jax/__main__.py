"""`python -m hst_jax`: the same as `hst-jax`."""

import sys

from hst_jax.cli import main

sys.exit(main())
