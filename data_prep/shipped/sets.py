"""The packed data sets that the shipped model is trained and validated on."""

import collections
import functools
import gzip
import itertools
import json
import logging
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_prep import vrd
from data_prep.shipped import generated
from data_prep.shipped.photographs import Photographs
from data_prep.shipped.surroundings import Surroundings
from reformer_jax import read_scenes
from reformer_jax.data.caption_graphs import with_graph, with_phrases
from reformer_jax.data.writing import write_dataset
from reformer_jax.detector.classes import BEYOND_COCO, COCO, split_classes
from reformer_jax.figures.selection import nodes
from reformer_jax.formats.names import read_names
from reformer_jax.scene import Scene

NAMES = Path(__file__).parents[1] / "names.csv"
_DETECTABLE = {*split_classes(COCO), *BEYOND_COCO}
_GRAPHS = ("coco/vcoco", "graphs/coco_vrd", "graphs/coco_vsr", "graphs/coco_vcoco")
_LEAST_TRIPLES, _LEAST_BOXES = 25, 40
_logger = logging.getLogger("reformer_jax")


class Extent(NamedTuple):
    """What is read besides the 5,842 photographs of COCO that are a fair sample or have several captions."""

    flickr: int  # Of 6,000.
    related: int  # Of the 4,828 that have a true graph.
    others: int  # Of 30,540.
    detected: int  # Of Flickr's. The detectors also read the fair ones with five captions.
    lends: bool  # Whether the rest borrow `Surroundings` from those.
    validates: bool = True  # If not, a run keeps its last weights.
    draws: int = 1  # Of each layout's boxes and features. A long run learns a single draw's noise by heart.


class Sets:
    def __init__(
        self, data: Path, sydney: Path, photographs: Photographs, folder: Path, extent: Extent
    ) -> None:
        self._data, self._folder, self._photographs, self._extent = data, folder, photographs, extent
        self._coco, self._flickr = self._read("coco/photographed"), self._read("graphs/flickr8k_entities")
        ids = map(int, (data / "coco/sydney_ids.txt").read_text().split())
        self._paths: dict[str | int, Path] = {id_: sydney / f"data/{n}.jpg" for n, id_ in enumerate(ids)}
        fair = {int(path.stem): path for path in (data / "coco/photos").glob("*.jpg")}
        self._paths |= fair | {scene.id: data / "flickr8k/images" / str(scene.id) for scene in self._flickr}
        self._renamed = {(kind, old): new for kind, old, new in read_names(str(NAMES))}

        graphs = [row for name in _GRAPHS for row in self._rows(name)]
        in_graphs = {row["id"] for row in graphs}
        kinds = collections.defaultdict(list)
        for scene in sorted(self._coco + self._flickr, key=_seed):  # So any beginning is a good sample.
            if scene.split == "train":
                kind = "related" if scene.id in in_graphs else "others"
                kind = "scarce" if scene.id in fair or len(scene.captions) > 1 else kind
                kinds["flickr" if isinstance(scene.id, str) else kind].append(scene)
        # What any of the sets holds out enters none. That includes VRD's own, on COCO's photographs.
        self._held_out = {
            row["id"] for row in graphs if {row["split"], row.get("source_split")} & {"val", "test"}
        }
        self._held_out |= {scene.id for scene in self._coco if scene.split != "train"}
        seen = (scene.id for kind, own in kinds.items() for scene in own[: getattr(extent, kind, None)])
        self._seen, self._fair = set(seen) - self._held_out, set(fair)
        self._detects = {scene.id for scene in kinds["flickr"][: extent.detected]}
        self._detects |= {s.id for s in kinds["scarce"] if s.id in fair and len(s.captions) >= 5}

    def folder(self, name: str) -> Path:
        """Packs the set, unless that is done."""
        if not (folder := self._folder / name).exists():
            _logger.info("Packing %s.", name)
            if name == "vrd_whole":
                vrd.main([str(folder), str(self._data / "vrd")])
            else:
                write_dataset(folder, getattr(self, name)())
        return folder

    def fair(self) -> Iterator[Scene]:
        """A fair sample of COCO, with the validation photographs."""
        validation = {s.id for s in self._coco if s.split == "val" and self._extent.validates}
        wanted = self._fair & self._seen | validation
        return self._captioned(s for s in self._coco if s.id in wanted)

    def biased(self) -> Iterator[Scene]:
        """The other photographs of COCO, each with a person, a vehicle, a street fixture or a pet."""
        return self._captioned(s for s in self._coco if s.id in self._seen and s.id not in self._fair)

    def flickr(self) -> Iterator[Scene]:
        return self._captioned(self._plainly(s) for s in self._flickr if s.id in self._seen)

    def layouts(self) -> Iterator[Scene]:
        """COCO's other training images, with generated features."""
        for draw, layout in itertools.product(range(self._extent.draws), self._layouts):
            if layout.id not in self._seen:
                scene = layout.replace(id=f"{layout.id}-{draw}") if self._extent.draws > 1 else layout
                yield self._generator.with_features(self._as_if_read(scene), _random(scene))

    def parsed(self) -> Iterator[Scene]:
        """The graphs that the captions of COCO's photographs state."""
        scenes = (with_graph(scene).replace(captions=()) for scene in self._coco if scene.id in self._seen)
        return (self._featured(_as_if_detected(scene)) for scene in self._common(scenes))

    def stated(self) -> Iterator[Scene]:
        """The graphs that `parsed` lacks, with generated features: those of layouts, and of surroundings."""
        lent = (self._surroundings.added_to(scene, _random(scene, "graph")) for scene in self._layouts)
        for scene in self._common(map(with_graph, lent)):
            labels = {(scene.labels or ())[box] for box in nodes(scene.relations or ())}
            if scene.id not in self._seen or labels & BEYOND_COCO.keys():
                detected = _as_if_detected(scene, most=14)
                yield self._generator.with_features(detected, _random(scene, "graph")).replace(captions=())

    def entities(self) -> Iterator[Scene]:
        scenes = [
            self._plainly(s).replace(captions=(), phrases=None) for s in self._flickr if s.id in self._seen
        ]
        counts = collections.Counter(label for scene in scenes for label in scene.labels or ())
        for scene in self._common(scenes):
            labels = [label if counts[label] >= _LEAST_BOXES else "object" for label in scene.labels or ()]
            yield self._featured(self._as_trained(scene.replace(labels=labels), scene.id in self._detects))

    def verbs(self) -> Iterator[Scene]:
        scenes = self._read("coco/vcoco") + self._read("graphs/coco_vcoco")
        return (self._featured(s) for s in scenes if s.id in self._seen)

    def places(self) -> Iterator[Scene]:
        """VRD and VSR on COCO's photographs."""
        scenes = self._read("graphs/coco_vrd") + self._read("graphs/coco_vsr")
        by_id = {s.id: s for s in reversed(scenes) if s.id in self._seen}
        return map(self._featured, self._common(by_id.values()))

    def vrd(self) -> Iterator[Scene]:
        return self._without_photographs(read_scenes(self.folder("vrd_whole")), "graphs/coco_vrd")

    def genome(self) -> Iterator[Scene]:
        return self._without_photographs(self._read("visual_genome/sample"), "graphs/coco_vg")

    def _without_photographs(self, scenes: Iterable[Scene], joined: str) -> Iterator[Scene]:
        """Leaves out of training the images that are known to be COCO's held-out ones."""
        held_out = {str(row["source_id"]) for row in self._rows(joined) if row["split"] != "train"}
        return (scene for scene in scenes if scene.split != "train" or str(scene.id) not in held_out)

    def _captioned(self, scenes: Iterable[Scene]) -> Iterator[Scene]:
        for scene in scenes:
            if scene.split == "val" or scene.id in self._detects:
                detected = self._as_trained(scene, detects=True)
                # Without true links, the detections' own labels also give those of clothes and surroundings.
                yield self._featured(
                    detected if scene.phrases else with_phrases(detected.replace(truth=None))
                )
            else:
                yield self._featured(self._as_if_read(scene.replace(relations=None)))

    def _as_if_read(self, scene: Scene) -> Scene:
        if self._extent.lends:
            scene = self._surroundings.added_to(scene, _random(scene, "surroundings"))
        return _as_if_detected(with_phrases(scene), most=14 if self._extent.lends else 10)

    @functools.cached_property
    def _layouts(self) -> list[Scene]:
        return [s for s in self._read("coco/layouts") if s.split == "train" and s.id not in self._held_out]

    @functools.cached_property
    def _generator(self) -> generated.Generator:
        words = generated.common_words(self._layouts)
        real = [scene for name in ("fair", "biased") for scene in read_scenes(self.folder(name), "train")]
        return generated.Generator(real, words, generated.word_vectors(words))

    @functools.cached_property
    def _surroundings(self) -> Surroundings:
        lenders = self._detects & self._seen
        return Surroundings([self._as_trained(s, True) for s in self._coco + self._flickr if s.id in lenders])

    def _as_trained(self, scene: Scene, detects: bool) -> Scene:
        if not detects:
            return scene
        return _beside(scene, **self._photographs.detections(scene, self._paths[scene.id]))

    def _featured(self, scene: Scene) -> Scene:
        return self._photographs.with_features(scene, self._paths[scene.id])

    def _plainly(self, scene: Scene) -> Scene:
        return scene.replace(labels=[self._renamed.get(("label", name), name) for name in scene.labels or ()])

    def _common(self, scenes: Iterable[Scene]) -> list[Scene]:
        """Without rare predicates, and without the scenes that have no others."""
        name, scenes = (lambda old: self._renamed.get(("predicate", old), old)), list(scenes)
        counts = collections.Counter(name(r.predicate) for scene in scenes for r in scene.relations or ())
        kept = ([r for r in s.relations or () if counts[name(r.predicate)] >= _LEAST_TRIPLES] for s in scenes)
        return [scene.replace(relations=own) for scene, own in zip(scenes, kept, strict=True) if own]

    def _rows(self, name: str) -> list[dict[str, Any]]:
        with gzip.open(self._data / f"{name}.jsonl.gz") as lines:
            return list(map(json.loads, lines))

    def _read(self, name: str) -> list[Scene]:
        return [
            Scene(**{key: row[key] for key in row.keys() & Scene.__annotations__}) for row in self._rows(name)
        ]


def _seed(scene: Scene, purpose: str = "") -> int:
    return zlib.crc32(f"{scene.id}{purpose}".encode())


def _random(scene: Scene, purpose: str = "") -> np.random.Generator:
    return np.random.default_rng(_seed(scene, purpose))


def _beside(scene: Scene, **detections: Sequence) -> Scene:
    truth = scene.replace(captions=(), phrases=None, split=None)
    return scene.replace(**detections, relations=None, truth=truth)


def _as_if_detected(scene: Scene, most: int = 10) -> Scene:
    """True boxes as the detectors would give them: a little off, the small ones often missed, and few of a kind."""
    random, labels = _random(scene), np.array(scene.labels or (), str)
    sizes = scene.boxes[:, 2:] - scene.boxes[:, :2]
    areas = sizes.prod(axis=1) / (scene.width * scene.height)
    is_found = random.random(len(areas)) < np.interp(
        np.log10(areas + 1e-9), [-3.2, -2.3, -1.3], [0, 0.5, 0.93]
    )
    is_related = np.isin(np.arange(len(areas)), nodes(scene.relations or ()))
    is_found = is_found & np.isin(labels, list(_DETECTABLE)) | is_related
    found = [box for box in np.argsort(-areas, kind="stable") if is_found[box]]
    found = [box for n, box in enumerate(found) if (labels[found[:n]] == labels[box]).sum() < 6][:most]
    boxes = scene.boxes + np.tile(sizes, 2) * random.normal(0, 0.03, scene.boxes.shape)
    boxes = boxes.clip(0, [scene.width, scene.height] * 2)
    return _beside(scene, boxes=boxes[found].tolist(), labels=labels[found].tolist())
