"""How a photograph becomes regions, and the `feature_source` string that records it.

The string names the features, then after a semicolon the detectors, unless those are DETR's defaults.
Only the first part decides whether two sets of features can be mixed.
"""

import dataclasses
import math
import re
import shlex
from collections.abc import Mapping
from typing import Any, Literal, get_args

from reformer_jax.errors import UserError

Features = Literal["detr", "dinov2", "siglip"]
Detectors = Literal["detr", "owl-vit", "detr+owl-vit"]

# The environment variables that name a local copy of each network's weights.
WEIGHTS_VARIABLES = {
    "detr": "REFORMER_JAX_DETECTOR_WEIGHTS",
    "dinov2": "REFORMER_JAX_DINOV2_WEIGHTS",
    "siglip": "REFORMER_JAX_SIGLIP_WEIGHTS",
    "owl-vit": "REFORMER_JAX_OWL_VIT_WEIGHTS",
    "faster-rcnn": "REFORMER_JAX_FASTER_RCNN_WEIGHTS",
}
NAMES_VARIABLE = "REFORMER_JAX_FASTER_RCNN_LABELS"  # It names the file of Faster R-CNN's class names.
BOTTOM_UP = "bottom-up"  # The source that `pack` gives the published features, which Caffe made.
BOTTOM_UP_SIZE, MOST_PROPOSALS = 600, 300
DEFAULT_SIZE, DEFAULT_OWL_VIT_SIZE = 320, 576
# Models depend on this version's features. Any change to resizing, regions or pooling needs a new one.
_VERSION = 1
_SOURCE = re.compile(
    r"(?:detr-resnet-50/v{number}/size=(?P<size>{number})/weights=(?P<detr>{digest})"
    r"(?:/dinov2=(?P<dinov2>{digest}))?|siglip/v{number}/weights=(?P<siglip>{digest}))"
    r"(?:;boxes=(?P<boxes>{detector}(?:\+{detector})?)(?:;classes=(?P<classes>.+))?)?".format(
        number="[0-9]{1,9}", digest="[0-9a-f]{8}", detector="(?:detr|owl-vit):[0-9]{1,9}:[0-9a-f]{8}"
    )
)
_BOTTOM_UP_SOURCE = re.compile(
    r"faster-rcnn/v[0-9]{1,9}/size=(?P<size>[0-9]{1,9})/weights=(?P<digest>[0-9a-f]{8})"
    r";boxes=(?P<regions>[0-9-]+):(?P<overlap>[0-9](?:\.[0-9]+)?(?:e-[0-9]+)?)(?P<refine>:refined)?"
    r"(?P<named>;named)?(?:;classes=(?P<classes>.+))?"
)
_HUB_DETR = "830f5e2e"
_CELL, _DINOV2_CELL = 32, 14
_DINOV2_SCALE = 3 / 4  # Its cells are finer, and it was trained on smaller pictures.
_ASPECTS = (1, 3 / 2, 2 / 3, 9 / 4, 4 / 9)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Which networks run, and at what size.

    Attributes:
        size: DETR's inputs have about that many pixels squared. DINOv2's follow from it.
        classes: What to look for. With none, the detectors' own lists.
        digests: The start of the SHA-256 of each network's weights.
    """

    features: Features = "detr"
    detector: Detectors = "detr"
    size: int = DEFAULT_SIZE
    owl_vit_size: int = DEFAULT_OWL_VIT_SIZE
    classes: tuple[str, ...] = ()
    digests: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, kind in (("features", Features), ("detector", Detectors)):
            if (value := getattr(self, name)) not in get_args(kind):
                raise UserError(f"{name} = {value!r} is not known. Use one of: {', '.join(get_args(kind))}.")
        for size in (self.size, self.owl_vit_size):
            _check_size(size)

    def __str__(self) -> str:
        digests = {"detr": _HUB_DETR, **self.digests}
        source = f"detr-resnet-50/v{_VERSION}/size={self.size}/weights={digests['detr']}"
        if self.features == "dinov2":
            source += f"/dinov2={digests['dinov2']}"
        elif self.features == "siglip":
            source = f"siglip/v{_VERSION}/weights={digests['siglip']}"
        if not self.fills_regions:
            sizes = {"detr": self.size, "owl-vit": self.owl_vit_size}
            source += ";boxes=" + "+".join(f"{name}:{sizes[name]}:{digests[name]}" for name in self.detectors)
        return source + (f";classes={','.join(self.classes)}" if self.classes else "")

    @property
    def detectors(self) -> list[str]:
        return self.detector.split("+")

    @property
    def networks(self) -> list[str]:
        return list(dict.fromkeys([*self.detectors, self.features]))

    @property
    def fills_regions(self) -> bool:
        """Whether doubtful detections make up a least number of regions. With SigLIP, its views do that."""
        return self.features != "siglip" and self.detector == "detr" and not self.classes

    @classmethod
    def parse(cls, feature_source: str | None) -> "Recipe":
        match = _SOURCE.fullmatch(feature_source or "")
        if not match:
            origin = repr(feature_source) if feature_source else "an unnamed extractor"
            raise UserError(
                f"features from {origin} cannot be made from photographs here, and the built-in detector's "
                "mean something else. Give regions from that extractor, or use a model that was trained on "
                "the output of `reformer-jax extract`."
            )
        _check_version(match[0])
        boxes = sorted(part.split(":") for part in match["boxes"].split("+")) if match["boxes"] else []
        sizes = {name: int(size) for name, size, _ in boxes}
        digests = {name: match[name] for name in get_args(Features) if match[name]}
        return cls(
            list(digests)[-1],
            "+".join(sizes) or "detr",  # type: ignore[arg-type]
            sizes.get("detr", int(match["size"] or DEFAULT_SIZE)),
            sizes.get("owl-vit", DEFAULT_OWL_VIT_SIZE),
            tuple(match["classes"].split(",")) if match["classes"] else (),
            digests | {name: digest for name, _, digest in boxes},
        )

    def input_size(self, width: int, height: int, network: str = "detr") -> tuple[int, int]:
        """The width and height of the bucket whose shape is nearest to the photograph's."""
        if network == "owl-vit":  # It was trained on squares.
            return (round(self.owl_vit_size / _CELL) * _CELL,) * 2
        root = math.sqrt(min(_ASPECTS, key=lambda aspect: abs(math.log(aspect * height / width))))
        size, cell = (self.size, _CELL) if network == "detr" else (self.size * _DINOV2_SCALE, _DINOV2_CELL)
        return round(size * root / cell) * cell, round(size / root / cell) * cell

    def options(self) -> dict[str, object]:
        size = self.owl_vit_size if self.detector == "owl-vit" else self.size
        return {"features": self.features, "detector": self.detector, "size": size}


@dataclasses.dataclass(frozen=True)
class RegionRule:
    """Which of Faster R-CNN's proposals are kept: the confident ones, but from `least` to `most`.

    Attributes:
        overlap: A box that overlaps a better one by more than this is suppressed.
        refine: Whether the box head moves the boxes, which then suppress each other across classes.
    """

    least: int = 36
    most: int = 36
    overlap: float = 0.3
    refine: bool = False

    @classmethod
    def of(
        cls, regions: int | str | None, overlap: float | None = None, refine: bool | None = None
    ) -> "RegionRule":
        """From a count, a range such as "10-100", or "paper"."""
        text = {"None": str(cls.most), "paper": "10-50"}.get(str(regions), str(regions))
        match = re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
        least, most = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= least <= most <= MOST_PROPOSALS:
            raise UserError(
                f"regions = {regions!r} cannot be kept. Give a count such as 36 or a range such as 10-100, "
                f"within 1-{MOST_PROPOSALS}, or paper."
            )
        if overlap is not None and not 0 < overlap <= 1:
            raise UserError(f"overlap = {overlap} is no intersection over union. Give one above 0, up to 1.")
        return cls(least, most, float(overlap or cls.overlap), bool(refine))

    @property
    def regions(self) -> str:
        return str(self.most) if self.least == self.most else f"{self.least}-{self.most}"


@dataclasses.dataclass(frozen=True)
class BottomUpRecipe:
    """How Faster R-CNN runs.

    Attributes:
        size: Of a photograph's short side, once resized.
        named: Whether labels are names and not numbers. With None, they are if the names can be found.
    """

    size: int = BOTTOM_UP_SIZE
    rule: RegionRule = RegionRule()
    classes: tuple[str, ...] = ()
    named: bool | None = None
    digests: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_size(self.size)

    def __str__(self) -> str:
        source = f"faster-rcnn/v{_VERSION}/size={self.size}/weights={self.digests['faster-rcnn']}"
        source += f";boxes={self.rule.regions}:{self.rule.overlap}{':refined' if self.rule.refine else ''}"
        source += ";named" if self.named else ""
        return source + (f";classes={','.join(self.classes)}" if self.classes else "")

    @classmethod
    def parse(cls, feature_source: str | None) -> "BottomUpRecipe | None":
        """None if the features are another network's. The published ones do not tell their rule."""
        if not (match := _BOTTOM_UP_SOURCE.fullmatch(feature_source or "")):
            return cls() if feature_source == BOTTOM_UP else None
        _check_version(match[0])
        return cls(
            int(match["size"]),
            RegionRule.of(match["regions"], float(match["overlap"]), bool(match["refine"])),
            tuple(match["classes"].split(",")) if match["classes"] else (),
            bool(match["named"]),
            {"faster-rcnn": match["digest"]},
        )

    def options(self) -> dict[str, object]:
        rule = {"regions": self.rule.regions, "overlap": self.rule.overlap, "refine": self.rule.refine}
        return {"detector": "faster-rcnn", "size": self.size, **rule}


AnyRecipe = Recipe | BottomUpRecipe


def recipe_for(
    detector: Any = "detr",
    features: Features | None = None,
    size: int | None = None,
    regions: int | str | None = None,
    overlap: float | None = None,
    refine: bool | None = None,
) -> AnyRecipe:
    """From the options of `Detector`."""
    if detector == "faster-rcnn":
        if features is not None:
            raise UserError(f"faster-rcnn has features of its own. Leave out features = {features!r}.")
        return BottomUpRecipe(
            BOTTOM_UP_SIZE if size is None else size, RegionRule.of(regions, overlap, refine)
        )
    if refine or regions is not None or overlap is not None:
        raise UserError(f"regions, overlap and refine are for faster-rcnn, not {detector}. Leave them out.")
    sizes: dict[str, Any] = (
        {} if size is None else {"owl_vit_size" if detector == "owl-vit" else "size": size}
    )
    return Recipe("detr" if features is None else features, detector, **sizes)


def parse_source(feature_source: str | None) -> AnyRecipe:
    """The recipe that makes features of that name, or a `UserError` that says why there is none."""
    return BottomUpRecipe.parse(feature_source) or Recipe.parse(feature_source)


def same_features(first: str | None, second: str | None) -> bool:
    """Whether two sources may be one extractor, whatever found their boxes.

    An unnamed one may be any but DETR, DINOv2 or SigLIP, whose features always carry their name.
    Faster R-CNN at Caffe's size counts as the extractor of the published bottom-up features.
    """
    if not first or not second:
        return not _SOURCE.fullmatch(first or second or "")
    first, second = sorted(source.split(";boxes=")[0] for source in (first, second))
    port = f"faster-rcnn/v{_VERSION}/size={BOTTOM_UP_SIZE}/"
    return first == second or (first == BOTTOM_UP and second.startswith(port))


def extract_command(feature_source: str | None) -> str | None:
    """The command that makes features of that name, if there is one."""
    try:
        recipe = parse_source(feature_source)
    except UserError:
        return None
    words, options = ["reformer-jax", "extract"], recipe.options()
    usual = recipe_for(options["detector"]).options() | {"detector": "detr", "features": None}
    for name, value in (options | {"classes": ",".join(recipe.classes)}).items():
        if value and value != usual.get(name):
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return shlex.join(words)


def _check_size(size: int) -> None:
    if not 64 <= size <= 1536:
        raise UserError(f"the detector cannot work at size {size}. Give one from 64 to 1536.")


def _check_version(feature_source: str) -> None:
    if (version := int(feature_source.split("/")[1][1:])) != _VERSION:
        raise UserError(
            f"features from {feature_source!r} follow recipe v{version}, and this release knows "
            f"v{_VERSION}. Upgrade reformer-jax."
        )


DEFAULT_SOURCE = str(Recipe())
