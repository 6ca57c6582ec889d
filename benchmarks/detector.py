"""Seconds a photograph for Faster R-CNN, or what its program takes on a TPU that need not be there.

python -m benchmarks.detector PHOTOS [--weights FOLDER]
python -m benchmarks.detector --topology v5e:2x2 [--weights FOLDER]
"""

import json
import sys
from typing import Any

import jax
from PIL import Image

from benchmarks import common
from reformer_jax.detector import Detector
from reformer_jax.detector.bottom_up import BottomUp, on_canvas
from reformer_jax.detector.network import compiled
from reformer_jax.errors import UserError
from reformer_jax.feature_source import BOTTOM_UP_SIZE, BottomUpRecipe
from reformer_jax.formats.photo_files import find_photos
from reformer_jax.runtime.devices import keep_freed_memory
from reformer_jax.tools.compile import describe_devices


def time_photographs(paths: list[str], weights: str | None, repeats: int) -> dict[str, float]:
    """From the file to the scene. A first round, which compiles, is not counted."""
    photos, detector = find_photos(paths), Detector(weights, detector="faster-rcnn")
    timed = common.time_calls(lambda: list(detector.detect(photos)), repeats)
    seconds = timed["seconds"] / len(photos)
    return {"seconds": seconds, "compile": timed["compile"], "peak_bytes": common.host_peak_bytes()}


def compile_for(device: Any, weights: str | None) -> dict[str, int]:
    """A run uses one chip, whatever the slice."""
    program: Any = compiled(BottomUp(BottomUpRecipe(), weights).network)
    sharding = jax.sharding.SingleDeviceSharding(device)
    arguments = (*program.args, *on_canvas(Image.new("RGB", (640, 480)), BOTTOM_UP_SIZE))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    jitted = jax.jit(program.func.__wrapped__)  # Without this host's compiler options.
    memory: Any = jitted.lower(*shapes).compile().memory_analysis()
    return {"argument_bytes": memory.argument_size_in_bytes, "scratch_bytes": memory.temp_size_in_bytes}


def main() -> None:
    parser = common.parser(__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("photos", nargs="*", default=[])
    what.add_argument("--topology")
    parser.add_argument("--weights")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    keep_freed_memory()
    try:
        if args.topology:
            print(json.dumps(compile_for(describe_devices(args.topology)[0][0], args.weights)))
        else:
            print(json.dumps(time_photographs(args.photos, args.weights, args.repeats)))
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
