"""Rate and peak memory of `pack` on generated input, and the rate of reading the result in random order.

python -m benchmarks.packing FOLDER --images 20000      a bottom-up TSV of 36 x 2048, with five captions each
python -m benchmarks.packing FOLDER --genome 108000     Visual Genome's JSON files, with as many images
"""

import base64
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import common
from reformer_jax.data.dataset import Dataset


def write_features(folder: Path, count: int) -> list[str]:
    random = np.random.default_rng(0)
    boxes = base64.b64encode(np.sort(random.random((36, 4), np.float32) * 480).data).decode()
    pool = [base64.b64encode(random.random((36, 2048), np.float32).data).decode() for _ in range(64)]
    regions, captions = folder / f"{count}.tsv", folder / f"{count}.csv"
    if not captions.exists():
        with open(regions, "w") as file:
            file.writelines(f"{i}\t640\t480\t36\t{boxes}\t{pool[i % 64]}\n" for i in range(count))
        text = "Caption {} of a generated image with ten words."
        rows = (f"{i},{text.format(n)}\n" for i in range(count) for n in range(5))
        captions.write_text("image,caption\n" + "".join(rows))
    return ["--regions", str(regions), "--captions", str(captions)]


def write_genome(folder: Path, count: int) -> list[str]:
    def thing(n: int) -> dict[str, object]:
        names = {"synsets": [f"thing.n.{n:02}"], "names": [f"thing {n}"], "merged_object_ids": []}
        return {"object_id": n, "x": n, "y": 2 * n, "w": 100, "h": 200, **names}

    edge = {"predicate": "ON", "relationship_id": 1, "synsets": ["along.r.01"]}
    edges = [edge | {"subject": thing(n), "object": thing(0)} for n in range(21)]
    contents = {
        "objects": {"objects": [thing(n) for n in range(24)]},
        "relationships": {"relationships": edges},
        "image_data": {"width": 800, "height": 600},
    }
    for name, content in contents.items():
        if not (path := folder / f"{count}-{name}.json").exists():
            rest = json.dumps(content)[1:]
            with open(path, "w") as file:
                file.writelines(f'{", " if i else "["}{{"image_id": {i}, {rest}' for i in range(count))
                file.write("]")
    return ["--graphs", *(str(folder / f"{count}-{name}.json") for name in contents)]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("folder", type=Path, help="for the input, which is kept and reused, and the output")
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--genome", type=int, metavar="IMAGES")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    count, out = args.genome or args.images, args.folder / "packed"
    inputs = (write_genome if args.genome else write_features)(args.folder, count)

    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "reformer_jax", "pack", out, *inputs], check=True)
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    start = time.perf_counter()
    split = Dataset(out).split("train")
    split[0], split.region_counts
    opened = time.perf_counter()
    for index in np.random.default_rng(0).permutation(count)[:2000]:
        split[index]
    result = {
        "images": count,
        "input_gb": sum(Path(word).stat().st_size for word in inputs if word[:2] != "--") / 1e9,
        "seconds": seconds,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "packed_a_second": count / seconds,
        "peak_mb": common.host_peak_bytes(usage) / 2**20,
        "open_ms": 1000 * (opened - start),
        "read_a_second": min(count, 2000) / (time.perf_counter() - opened),
    }
    print(json.dumps({name: round(value, 2) for name, value in result.items()}))


if __name__ == "__main__":
    main()
