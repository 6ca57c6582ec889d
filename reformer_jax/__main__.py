"""`python -m reformer_jax` is `reformer-jax`."""

import sys

from reformer_jax.cli import main

sys.exit(main())
