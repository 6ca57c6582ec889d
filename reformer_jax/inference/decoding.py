"""The choices of how a trained model decodes, and the checks on them."""

import dataclasses
import math
import numbers
from typing import Any, TypedDict

from reformer_jax.config import WIDEST_BEAM
from reformer_jax.errors import UserError

_CONSENSUS_BEAM = 16
_PLAIN_BEAM = 3  # For a model that has no beam of its own, where a choice rules out consensus.


def _choice(default: Any, low: float, high: float, placeholder: str, summary: str, **options: Any) -> Any:
    """With what its check and its flag need."""
    kind = float if isinstance(default, float) else int
    about = {"range": (kind, low, high), "flag": {"type": kind, "metavar": placeholder, "help": summary}}
    return dataclasses.field(default=default, metadata=about, **options)


class Choices(TypedDict, total=False):
    """The fields of `Decoding`, as keywords."""

    beam: int | None
    n_best: int
    samples: int
    temperature: float
    top_p: float
    seed: int
    length_penalty: float
    no_repeat_ngram: int
    tail: float


@dataclasses.dataclass(frozen=True)
class Decoding:
    """docs/predicting.md explains each. No `beam` means the model's own, and 0 turns the others off."""

    beam: int | None = _choice(None, 1, WIDEST_BEAM, "K", "1 is greedy (default: the model's own)")
    n_best: int = _choice(0, 0, WIDEST_BEAM, "N", "list the N best captions, with their log-probabilities")
    length_penalty: float = _choice(0.0, -10, 10, "A", "rank by log-probability / length^A; more is longer")
    no_repeat_ngram: int = _choice(0, 0, math.inf, "N", "let no run of N words occur twice")
    samples: int = _choice(0, 0, WIDEST_BEAM, "N", "draw N captions instead of searching")
    temperature: float = _choice(1.0, 1e-6, math.inf, "T", "for samples; less is safer (default: 1)")
    top_p: float = _choice(1.0, 1e-6, 1, "P", "draw among the likeliest words that add up to P (default: 1)")
    # It reaches a compiled program as data, so another seed is the same program.
    seed: int = _choice(0, 0, math.inf, "S", "for samples (default: 0)", compare=False, repr=False)
    tail: float = _choice(0.0, 0, 10, "POWER", "favour rare predicates: divide by frequency^POWER")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not field.default:
                _check(field.name, value, *field.metadata["range"])
        if self.samples and (self.n_best or self.beam):
            other = "n_best" if self.n_best else "beam"
            raise UserError(f"samples draws captions, and {other} searches for them. Give one of the two.")
        if not self.samples and (self.temperature, self.top_p) != (1, 1):
            raise UserError("temperature and top_p apply to sampling. Give a number of samples too.")
        if self.beam and self.n_best > self.beam:
            raise UserError(
                f"A beam of {self.beam} cannot hold the {self.n_best} best. Widen it, or leave it out."
            )

    def hypotheses(self, own_beam: int) -> int:
        """How many captions of an image are in the making at once."""
        if self.is_by_consensus(own_beam):
            return _CONSENSUS_BEAM
        return self.samples or self.beam or max(own_beam or _PLAIN_BEAM, self.n_best)

    def is_by_consensus(self, own_beam: int) -> bool:
        """A model may choose so, unless it is asked for a particular search."""
        return not (own_beam or self.beam or self.n_best or self.samples or self.length_penalty)

    def images_at_once(self, batch_size: int, own_beam: int) -> int:
        """Fewer than `batch_size` with so many hypotheses that they might not fit in memory."""
        check_batch_size(batch_size)
        return max(min(batch_size, WIDEST_BEAM**2 // self.hypotheses(own_beam) ** 2), 1)


def check_batch_size(size: int) -> None:
    _check("batch_size", size, int, 1, math.inf)


def _check(name: str, value: float, kind: type, low: float, high: float) -> None:
    is_whole = kind is int
    if not isinstance(value, numbers.Integral if is_whole else numbers.Real) or not math.isfinite(value):
        wanted = "a whole number" if is_whole else "a number"
    elif value < low:
        wanted = f"{low:g} or more"
    elif value > high:
        wanted = f"{high:g} or less"
    else:
        return
    raise UserError(f"The {name.replace('_', ' ')} is {value!r}. Give {wanted}.")
