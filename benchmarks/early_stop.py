"""What stopping early saves a trained model, against the same weights with the end token forbidden.

python -m benchmarks.early_stop WORKDIR
"""

import json
import sys
from pathlib import Path

from benchmarks import common, workload
from reformer_jax.config import Config, from_dict
from reformer_jax.inference.folder import load_model
from reformer_jax.runtime import caches, devices


def main(workdir: Path) -> None:
    devices.keep_freed_memory()
    caches.enable_compilation_cache()
    config = from_dict(Config, json.loads((workdir / "config.json").read_text()))
    weights = load_model(workdir)[1]
    products = workload.Product(config, weights), workload.Product(config, workload.never_ending(weights))
    for name, beams in (("greedy", 1), ("beam 5", 5), ("SCST step", 0)):
        works = [each.decoding(beams, 10) if beams else each.training("scst", 10) for each in products]
        early, full = (1000 * common.time_calls(work.call, 3, work.period)["seconds"] for work in works)
        print(f"{name}: {early:.0f} ms, against {full:.0f} ms at full length ({early / full - 1:+.0%})")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
