"""`python -m reformer_jax.main --config=configs/joint.py` is `reformer-jax train` with the same flags."""

import sys

from reformer_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
