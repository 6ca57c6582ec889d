"""A `Scene` as a `tf.train.Example`, and the TFDS features that describe it. Only the latter import TFDS."""

import json
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from reformer_jax.scene import Phrase, Relation, Scene

# The wire format of tf.train.Example. TFDS's own class takes seconds to import.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "bytes" number: 1 type_name: "Bytes" }
  field { name: "integers" number: 3 type_name: "Integers" } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_Example: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Example"))

_TEXTS = ("feature_source", "split", "caption")
_OPTIONAL = ("labels", "scores", "features", "relations", "phrases", "truth", *_TEXTS)
_RESULTS = ("caption_phrases", "graph", "candidates", "renamings", "metrics")  # Not stored.
_NO_TRUTH = Scene(id="none", width=1, height=1)


def tfds_features(feature_dim: int) -> Any:
    """What stock TFDS needs to decode the records. `known` lists the optional fields that a scene has.

    `phrases` has the list of each caption, as JSON.
    """
    from tensorflow_datasets import features

    def array(dtype: type, *shape: int | None) -> Any:
        return features.Tensor(shape=shape, dtype=dtype, encoding="bytes")

    def fields() -> dict[str, Any]:
        return {
            **{name: features.Text() for name in ("id", *_TEXTS)},
            **{
                name: features.Sequence(features.Text())
                for name in ("known", "labels", "captions", "phrases", "predicates")
            },
            "id_is_integer": features.Scalar(np.bool_),
            "size": array(np.float64, 2),
            "boxes": array(np.float32, None, 4),
            "scores": array(np.float32, None),
            "features": array(np.float16, None, max(feature_dim, 1)),
            "pairs": array(np.int32, None, 2),
            "probabilities": array(np.float64, None),
        }

    return features.FeaturesDict({**fields(), "truth": fields()})


def encode(scene: Scene, *, with_features: bool = True) -> bytes:
    """The record of a scene. Equal scenes give equal bytes."""
    example = _Example()
    for prefix, part in (("", scene), ("truth/", scene.truth or _NO_TRUTH)):
        for name, values in _byte_lists(part, with_features).items():
            example.features.entries.add(key=prefix + name).value.bytes.value.extend(values)
        flag = example.features.entries.add(key=prefix + "id_is_integer")
        flag.value.integers.value.append(int(isinstance(part.id, int)))
    return example.SerializeToString()


def _byte_lists(scene: Scene, with_features: bool) -> dict[str, list[bytes]]:
    def strings(values: Iterable[str]) -> list[bytes]:
        return [value.encode() for value in values]

    def array(values: Any, dtype: str) -> list[bytes]:
        return [b"" if values is None else np.asarray(values, dtype).tobytes()]

    known = [name for name in _OPTIONAL if getattr(scene, name) is not None]
    edges = scene.relations or ()
    return {
        "id": strings([str(scene.id)]),
        **{name: strings([getattr(scene, name) or ""]) for name in _TEXTS},
        "known": strings(name for name in known if with_features or name != "features"),
        "labels": strings(scene.labels or ()),
        "captions": strings(scene.captions),
        "phrases": strings(map(json.dumps, scene.phrases or ())),
        "predicates": strings(edge.predicate for edge in edges),
        "size": array([scene.width, scene.height], "<f8"),
        "boxes": array(scene.boxes, "<f4"),
        "scores": array(scene.scores, "<f4"),
        "features": array(scene.features if with_features else None, "<f2"),
        "pairs": array([(edge.subject, edge.object) for edge in edges], "<i4"),
        "probabilities": array([math.nan if e.probability is None else e.probability for e in edges], "<f8"),
    }


def decode(record: bytes, feature_dim: int, regions_only: bool = False) -> Scene:
    """The scene in a record, or with `regions_only` that without its targets. Its arrays are read-only views."""
    entries = _Example.FromString(record).features.entries
    return _scene({entry.key: entry.value for entry in entries[:]}, "", feature_dim, regions_only)


def _scene(entries: dict[str, Any], prefix: str, feature_dim: int, regions_only: bool = False) -> Scene:
    def strings(name: str) -> tuple[str, ...]:
        return tuple(map(bytes.decode, entries[prefix + name].bytes.value[:]))  # A slice is made in one call.

    def array(name: str, dtype: str) -> np.ndarray:
        return np.frombuffer(entries[prefix + name].bytes.value[0], dtype)

    known, (name,), boxes = strings("known"), strings("id"), array("boxes", "<f4").reshape(-1, 4)
    width, height = (int(side) if side.is_integer() else side for side in array("size", "<f8").tolist())
    fields: dict[str, Any] = dict.fromkeys((*_OPTIONAL, *_RESULTS))
    fields.update({text: strings(text)[0] for text in _TEXTS if text in known})
    if "labels" in known:
        fields["labels"] = strings("labels")
    if "scores" in known:
        fields["scores"] = array("scores", "<f4")
    if "features" in known and feature_dim:
        fields["features"] = array("features", "<f2").reshape(len(boxes), feature_dim)
    if "relations" in known and not regions_only:
        pairs, chances = array("pairs", "<i4").reshape(-1, 2).tolist(), array("probabilities", "<f8").tolist()
        edges = zip(pairs, strings("predicates"), chances, strict=True)
        fields["relations"] = tuple(
            Relation(subject, predicate, target, None if math.isnan(chance) else chance)
            for (subject, target), predicate, chance in edges
        )
    if "phrases" in known and not regions_only:
        fields["phrases"] = tuple(
            tuple(Phrase(start, end, tuple(named)) for start, end, named in json.loads(listed))
            for listed in strings("phrases")
        )
    if "truth" in known and not regions_only:
        fields["truth"] = _scene(entries, "truth/", feature_dim)
    # It was checked when it was written, and checking features again would halve the rate of reading.
    scene = object.__new__(Scene)
    vars(scene).update(
        fields,
        id=int(name) if entries[prefix + "id_is_integer"].integers.value[0] else name,
        width=width,
        height=height,
        boxes=boxes,
        captions=() if regions_only else strings("captions"),
    )
    return scene
