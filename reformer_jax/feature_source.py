"""How a photograph becomes regions, and the `feature_source` string that records it.

The string names the features, then after a semicolon the detectors, unless DETR filled 10 to 50 regions.
Only the first part decides whether two sets of features can be mixed.
"""

import dataclasses
import math
import re
import shlex
from collections.abc import Mapping
from typing import Any, Literal, get_args

from reformer_jax.errors import UserError

FeatureNetwork = Literal["detr", "dinov2", "siglip", "own"]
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
_SHIPPED_DETECTOR, _SHIPPED_SIZE = "detr+owl-vit", 384
_FILLED = "10-50"
# Models depend on this version's features. Any change to resizing, regions or pooling needs a new one.
_VERSION = 1
_SOURCE = re.compile(
    r"(?:detr-resnet-50/v{number}/size=(?P<size>{number})/weights=(?P<detr>{digest})"
    r"(?:/dinov2=(?P<dinov2>{digest}))?|siglip/v{number}/weights=(?P<siglip>{digest})"
    r"|own/v{number}/(?P<own>\w+))"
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
        digests: The start of the SHA-256 of each network's weights. For "own" features, the function's name.
        may_fill: See `fills_regions`.
    """

    features: FeatureNetwork = "detr"
    detector: Detectors = "detr"
    size: int = DEFAULT_SIZE
    owl_vit_size: int = DEFAULT_OWL_VIT_SIZE
    classes: tuple[str, ...] = ()
    digests: Mapping[str, str] = dataclasses.field(default_factory=dict)
    may_fill: bool = True

    def __post_init__(self) -> None:
        if self.detector not in get_args(Detectors):
            known = ", ".join([*get_args(Detectors), "faster-rcnn"])
            raise UserError(f"detector = {self.detector!r} is not known. Use one of: {known}.")
        for size in (self.size, self.owl_vit_size):
            _check_size(size)

    def __str__(self) -> str:
        digests = {"detr": _HUB_DETR, **self.digests}
        source = f"detr-resnet-50/v{_VERSION}/size={self.size}/weights={digests['detr']}"
        if self.features == "dinov2":
            source += f"/dinov2={digests['dinov2']}"
        elif self.features == "siglip":
            source = f"siglip/v{_VERSION}/weights={digests['siglip']}"
        elif self.features == "own":
            source = f"own/v{_VERSION}/{digests['own']}"
        if not self.fills_regions:
            sizes = {"detr": self.size, "owl-vit": self.owl_vit_size}
            source += ";boxes=" + "+".join(f"{name}:{sizes[name]}:{digests[name]}" for name in self.detectors)
        return source + (f";classes={','.join(self.classes)}" if self.classes else "")

    @property
    def detectors(self) -> list[str]:
        return self.detector.split("+")

    @property
    def networks(self) -> list[str]:
        return [name for name in dict.fromkeys([*self.detectors, self.features]) if name != "own"]

    @property
    def fills_regions(self) -> bool:
        """Whether doubtful detections make up a least number of regions."""
        is_plain_detr = self.detector == "detr" and not self.classes
        return self.may_fill and is_plain_detr and self.features in ("detr", "dinov2")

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
        digests = {name: match[name] for name in get_args(FeatureNetwork) if match[name]}
        return cls(
            list(digests)[-1],
            "+".join(sizes) or "detr",  # type: ignore[arg-type]
            sizes.get("detr", int(match["size"] or DEFAULT_SIZE)),
            sizes.get("owl-vit", DEFAULT_OWL_VIT_SIZE),
            tuple(match["classes"].split(",")) if match["classes"] else (),
            digests | {name: digest for name, _, digest in boxes},
            may_fill=not boxes,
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
        features = self.digests.get("own", self.features)
        regions = _FILLED if self.fills_regions else None
        return {"features": features, "detector": self.detector, "size": size, "regions": regions}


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
    detector: Any = None,
    features: Any = None,
    size: int | None = None,
    regions: int | str | None = None,
    overlap: float | None = None,
    refine: bool | None = None,
) -> AnyRecipe:
    """From the options of `Detector`. With none, it is the shipped model's."""
    if detector == "faster-rcnn":
        if features is not None:
            raise UserError(f"faster-rcnn has features of its own. Leave out features = {features!r}.")
        rule = RegionRule.of(regions, overlap, refine)
        return BottomUpRecipe(BOTTOM_UP_SIZE if size is None else size, rule)
    digests = {"own": getattr(features, "__name__", "")} if callable(features) else {}
    if digests and not re.fullmatch(r"\w+", digests["own"]):
        raise UserError(f"features = {features!r} has no name for scenes to record. Define it with `def`.")
    if not digests and features not in (None, "detr", "dinov2", "siglip"):
        remedy = "Use one of detr, dinov2 and siglip, or a function of yours from --code FILE.py"
        raise UserError(f"features = {features!r} is not known. {remedy}.")
    is_light = features in ("detr", "dinov2")
    detector = detector or ("detr" if is_light else _SHIPPED_DETECTOR)
    sizes = {"detr": DEFAULT_SIZE if is_light else _SHIPPED_SIZE, "owl-vit": DEFAULT_OWL_VIT_SIZE}
    if size is not None:
        sizes[detector.partition("+")[0]] = size
    features = "own" if digests else features or "siglip"
    recipe = Recipe(features, detector, sizes["detr"], sizes["owl-vit"], (), digests, regions == _FILLED)
    if refine or overlap is not None or (regions is not None and not recipe.fills_regions):
        raise UserError(
            f"regions, overlap and refine are for faster-rcnn, not {detector}, except for regions = {_FILLED} "
            "with DETR alone and detr or dinov2 features. Leave them out."
        )
    return recipe


def parse_source(feature_source: str | None) -> AnyRecipe:
    """The recipe that makes features of that name, or a `UserError` that says why there is none."""
    return BottomUpRecipe.parse(feature_source) or Recipe.parse(feature_source)


def same_features(first: str | None, second: str | None) -> bool:
    """Whether two sources may be one extractor, whatever found their boxes.

    An unnamed one may be Faster R-CNN. The others of `extract` always carry their name.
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
    usual = BottomUpRecipe().options() if isinstance(recipe, BottomUpRecipe) else {}
    code = "FILE.py" if "own" in recipe.digests else None
    for name, value in (options | {"classes": ",".join(recipe.classes), "code": code}).items():
        if value and (name == "detector" or value != usual.get(name)):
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


FEATURELESS_SOURCE = str(Recipe())  # For a model that names no extractor, since it reads no features.
