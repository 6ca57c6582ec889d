"""The typed schema of a run's settings, and the checks that need no data and no devices."""

import dataclasses
import difflib
import math
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from reformer_jax.errors import UserError

STAGES = ("relations", "captions", "scst")
WIDEST_BEAM = 512  # Memory and time grow with the square of the beam.
_Section = TypeVar("_Section")
# A class or function of the user's, or "" for none. Only its name is ever stored, so files hold a string.
Code = Callable[..., Any] | str


def _within(default: Any, low: float, high: float = math.inf) -> Any:
    return dataclasses.field(default=default, metadata={"range": (low, high)})


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The architecture. The defaults are a plain 3+3 transformer on region features."""

    width: int = _within(512, 2)
    heads: int = _within(8, 1)
    ffn_width: int = _within(2048, 1)
    encoder_layers: int = _within(3, 1)
    decoder_layers: int = _within(3, 1)
    dropout: float = _within(0.1, 0, 0.99)
    input_dropout: float = _within(0.1, 0, 0.99)
    max_words: int = _within(16, 1)
    repeatable_words: int = _within(0, 0)
    tie_embeddings: bool = False
    post_norm: bool = False

    use_features: bool = True
    standardize_features: bool = False
    feature_dropout: float = _within(0.0, 0, 0.99)
    use_boxes: bool = False
    use_labels: bool = False
    box_width: int = _within(100, 1)
    label_width: int = _within(300, 1)
    region_order: Literal["none", "size", "left_to_right", "top_to_bottom"] = "none"

    box_attention: bool = False
    box_sinusoids: bool = True
    box_size_plus_one: bool = False
    extra_skip: bool = False

    weighted_layers: bool = False
    relation_head: bool = False
    pair_geometry: bool = False

    encoder: Code = ""
    attention: Code = ""
    cross_attention: Code = ""
    relations: Code = ""


@dataclasses.dataclass(frozen=True)
class WantedModel(ModelConfig):
    """The architecture that a run asks for. `max_words = 0` follows its longest caption."""

    max_words: int = _within(0, 0)


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """Where the data is, and how it becomes batches."""

    captions: str = ""
    graphs: str = ""
    names: str = ""
    overlap: Literal["warn", "drop", "ignore"] = "drop"
    glove: str = ""
    expects_glove: bool = False
    generated: bool = False
    min_word_count: int = _within(5, 1)
    max_regions: int = _within(50, 1)
    captions_per_image: int = _within(5, 1)
    pairs_per_image: int = _within(128, 2)
    background_weight: float = _within(1.0, 0)
    rare_weight: float = _within(0.0, 0)
    box_jitter: float = _within(0.0, 0)
    buckets: int = _within(3, 1, 8)
    on_devices: bool = False
    hide_labels: float = _within(0.2, 0, 1)
    hide_features: float = _within(0.05, 0, 1)
    unknown_labels: float = _within(0.02, 0, 1)


@dataclasses.dataclass(frozen=True)
class InferredLabelsConfig:
    """The relation labels that the frozen encoder gives the caption data."""

    soft: bool = False
    pairs: int = _within(64, 0)
    force: bool = False


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """Devices along each axis. `data = -1` takes all that `fsdp` leaves."""

    data: int = _within(-1, -1)
    fsdp: int = _within(1, 1)


@dataclasses.dataclass(frozen=True)
class StageConfig:
    """A stage's length and optimizer."""

    epochs: float = _within(1.0, 0)
    steps: int | None = _within(None, 0)
    batch_size: int = _within(32, 1)
    microbatches: int = _within(1, 1)
    learning_rate: float = _within(1e-3, 0)
    schedule: Literal["inverse_sqrt", "linear", "constant", "staircase"] = "inverse_sqrt"
    warmup_steps: int = _within(0, 0)
    beta2: float = _within(0.98, 0, 0.999999)
    weight_decay: float = _within(0.0, 0)
    clip_norm: float = _within(0.0, 0)
    clip_value: float = _within(0.0, 0)
    validate_every: int = _within(0, 0)
    new_word_boost: float = _within(1.0, 0)
    extra_loss: Code = ""


@dataclasses.dataclass(frozen=True)
class CaptionsConfig(StageConfig):
    """The cross-entropy stage."""

    label_smoothing: float = _within(0.0, 0, 0.99)


@dataclasses.dataclass(frozen=True)
class ScstConfig(StageConfig):
    """The self-critical stage."""

    samples: int = _within(5, 1)
    baseline: Literal["mean_of_others", "greedy"] = "mean_of_others"
    encoder_dropout: bool = False
    decoder_dropout: bool = False
    min_references: int = _within(1, 1)
    reward: Code = ""


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything about a run. docs/configuration.md explains each key."""

    name: str = "custom"
    seed: int = _within(0, 0, 2**32 - 1)
    log_every: int = _within(50, 1)
    checkpoint_every: int = _within(1000, 1)
    keep_checkpoints: int = _within(2, 2)
    steps_per_dispatch: int = _within(1, 1, 1000)
    init_from: str = ""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    beam_size: int = _within(3, 0, WIDEST_BEAM)
    min_confidence: float = _within(0.0, 0, 1)
    report_split: str = "test"
    relation_weight: float = _within(0.1, 0)
    phrase_weight: float = _within(0.0, 0)
    graph_batch_share: float = _within(0.0, 0)
    freeze_encoder: bool = False
    round_up_batches: bool = False
    callback: Code = ""

    model: WantedModel = WantedModel()
    data: DataConfig = DataConfig()
    inferred_labels: InferredLabelsConfig = InferredLabelsConfig()
    mesh: MeshConfig = MeshConfig()
    relations: StageConfig = StageConfig()
    captions: CaptionsConfig = CaptionsConfig()
    scst: ScstConfig = ScstConfig()

    def __post_init__(self) -> None:
        model = self.model
        if model.width % model.heads or model.width % 2:
            raise UserError(
                f"model.width = {model.width} must be even and a multiple of model.heads = {model.heads}. "
                "Change one of them."
            )
        if not (model.use_features or model.use_boxes or model.use_labels):
            raise UserError("The model has no input. Turn on model.use_features, use_boxes or use_labels.")
        if self.scst.baseline == "mean_of_others" and self.scst.samples < 2:
            raise UserError("scst.baseline = mean_of_others needs scst.samples of 2 or more. Or use greedy.")
        if self.data.hide_labels + self.data.hide_features > 1:
            raise UserError("data.hide_labels and data.hide_features add up to more than 1. Lower one.")


def from_dict(schema: type[_Section], values: Mapping[str, Any], prefix: str = "") -> _Section:
    """Builds a section of the schema from nested plain values. Missing keys take their defaults."""
    if not isinstance(values, Mapping):
        raise UserError(f"{prefix[:-1]} is a group of config keys. Set one of them, as in {prefix}KEY.")
    fields = {field.name: field for field in dataclasses.fields(typing.cast(Any, schema))}
    checked = {}
    for name, value in values.items():
        if name not in fields:
            raise unknown_key(prefix + name)
        kind: Any = fields[name].type
        if dataclasses.is_dataclass(kind):
            checked[name] = from_dict(typing.cast(Any, kind), value, f"{prefix}{name}.")
        else:
            checked[name] = _checked(prefix + name, value, fields[name])
    return schema(**checked)


def to_dict(section: Any) -> dict[str, Any]:
    """A dataclass as nested plain values, with the user's code by its name."""
    values = {field.name: getattr(section, field.name) for field in dataclasses.fields(section)}
    for name, value in values.items():
        if callable(value):
            values[name] = code_name(value)
        elif dataclasses.is_dataclass(value):
            values[name] = to_dict(value)
    return values


def code_name(code: Code) -> str:
    return code if isinstance(code, str) else getattr(code, "__name__", type(code).__name__)


def chosen(code: Code, default: Any) -> Any:
    """The user's class or function, or else ours."""
    return code if callable(code) else default


def code_in(section: Any) -> dict[str, Code]:
    """The user's code in one section, by key."""
    keys = (field.name for field in dataclasses.fields(section) if field.type == Code)
    return {key: getattr(section, key) for key in keys if getattr(section, key) != ""}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def unknown_key(key: str) -> UserError:
    """The error for a key that the schema lacks, with the nearest ones that it has."""
    nearest = difflib.get_close_matches(key, DEFAULTS, n=3)
    hint = f"Did you mean {' or '.join(nearest)}? " if nearest else ""
    return UserError(f"Unknown config key {key}. {hint}docs/configuration.md lists every key.")


def _checked(key: str, value: Any, field: dataclasses.Field) -> Any:
    kind: Any = field.type
    if kind == Code:
        if not (callable(value) or isinstance(value, str)):
            raise UserError(f"{key} = {value!r} has the wrong type. Give a class or a function.")
        return value
    options = typing.get_args(kind) or (kind,)
    if typing.get_origin(kind) is Literal:
        if value not in options:
            raise UserError(f"{key} = {value!r} is not known. Use one of: {', '.join(options)}.")
        return value
    if float in options and type(value) is int:
        value = float(value)
    if type(value) not in options:
        wanted = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}[options[0]]
        raise UserError(f"{key} = {value!r} has the wrong type. Give {wanted}.")
    if "range" in field.metadata and value is not None:
        low, high = field.metadata["range"]
        if not (low <= value <= high and math.isfinite(value)):
            wanted = f"{low} or more" if high == math.inf else f"a value from {low} to {high}"
            raise UserError(f"{key} = {value} is out of range. Give {wanted}.")
    return value


DEFAULTS = flatten(to_dict(Config()))
