"""What the networks make of each photograph, kept on disk so that none runs twice and a stopped run goes on."""

import functools
import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from etils import epath
from jaxtyping import Float

from reformer_jax.boxes import is_view, with_views
from reformer_jax.detector import Detector, regions
from reformer_jax.detector.network import compiled, in_groups
from reformer_jax.detector.networks.siglip import Siglip, SiglipHead
from reformer_jax.detector.networks.weights import SIGLIP, Checkpoint
from reformer_jax.formats.photos import read_photo
from reformer_jax.runtime.devices import photograph_dtype
from reformer_jax.runtime.files import write_whole
from reformer_jax.scene import Scene

SOURCE = "siglip/v1/weights=2c63cb7d;boxes=detr:384:830f5e2e+owl-vit:576:4dbe0399"
_SIZE, _BOXES_AT_ONCE = 224, 16


class Photographs:
    """SigLIP's patches take 300 kB a photograph, and give the features of any boxes."""

    def __init__(self, cache: Path) -> None:
        self._cache, self._siglip = cache, Checkpoint(SIGLIP, dtype=photograph_dtype())
        for name in ("patches", "detections"):
            (cache / name).mkdir(parents=True, exist_ok=True)

    def with_features(self, scene: Scene, photo: Path) -> Scene:
        """The scene with the six views after its boxes, as `extract --boxes` makes it."""
        patches, scene = self._patches(scene, photo), with_views(scene)
        boxes = scene.boxes / ([scene.width, scene.height] * 2)
        flat = patches.reshape(-1, patches.shape[-1]).astype(np.float32)
        pooled = [
            self._head(flat, regions.cell_shares(some, *patches.shape[:2]))
            for some in in_groups(boxes, _BOXES_AT_ONCE)
        ]
        features = np.concatenate(pooled)[: len(boxes)].astype(np.float16)
        return scene.replace(features=features, feature_source=SOURCE)

    def detections(self, scene: Scene, photo: Path) -> dict[str, Sequence]:
        """Its `boxes`, `labels` and `scores`, in the frame of the scene."""
        path = self._cache / "detections" / f"{scene.id}.json"
        if not path.exists():
            (found,) = self._detector.detect([photo])
            count = int((~is_view(found)).sum())
            fractions = found.boxes[:count] / ([found.width, found.height] * 2)
            rows = fractions.tolist(), (found.labels or ())[:count], np.asarray(found.scores)[:count].tolist()
            write_whole(epath.Path(path), json.dumps(rows).encode())
        boxes, labels, scores = json.loads(path.read_text())
        corners = np.reshape(boxes, (-1, 4)) * ([scene.width, scene.height] * 2)
        return {"boxes": corners.tolist(), "labels": labels, "scores": scores}

    def _patches(self, scene: Scene, photo: Path) -> Float[np.ndarray, "y x width"]:
        path = self._cache / "patches" / f"{scene.id}.npy"
        if not path.exists():
            (patches,) = self._tower(np.asarray(read_photo(photo).resize((_SIZE, _SIZE)))[None])
            np.save(saved := io.BytesIO(), np.asarray(patches[0], np.float16))
            write_whole(epath.Path(path), saved.getvalue())
        return np.load(path)

    @functools.cached_property
    def _detector(self) -> Detector:
        return Detector(features="siglip", detector="detr+owl-vit", size=384)

    @functools.cached_property
    def _tower(self) -> Callable:
        return compiled(Siglip(self._siglip))

    @functools.cached_property
    def _head(self) -> Callable:
        return compiled(SiglipHead(self._siglip))
