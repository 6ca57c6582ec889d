"""A feature extractor of one's own: each box is described by a grid of its colours.

reformer-jax extract photos/ --code examples/own_features.py --features colour_grid --out scenes.jsonl
reformer-jax pack data scenes.jsonl --captions captions.csv
reformer-jax train --config=ort:small --config.data.captions=data --workdir runs/colours
reformer-jax predict photo.jpg --model runs/colours --code examples/own_features.py
"""

import numpy as np
from PIL import Image

CELLS = 4


def colour_grid(photo: Image.Image, boxes: np.ndarray) -> np.ndarray:
    """Gets an upright RGB picture and rows of x1, y1, x2, y2 in its pixels. Returns a row for each box.

    Any library may do the work. Scenes and models record only this function's name, so rename it whenever
    you change what it computes.
    """
    grids = [photo.resize((CELLS, CELLS), Image.Resampling.BILINEAR, tuple(box)) for box in boxes]
    return np.stack([np.asarray(grid).ravel() for grid in grids]) / 127.5 - 1
