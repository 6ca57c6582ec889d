"""Reads the `infos_*.pkl` beside a peer's weights, from Python 2 or 3, without running anything in it."""

import collections
import os
from pathlib import Path
from typing import Any, NamedTuple

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing import safe_pickle, text


class Infos(NamedTuple):
    """A training run's command-line options, and its words. `words[0]` has id 1; id 0 ends a caption."""

    options: dict[str, Any]
    words: list[str]


class _Namespace:
    """Stands in for `argparse.Namespace`."""


_ALLOWED: safe_pickle.AllowList = {
    **safe_pickle.NUMPY,
    ("argparse", "Namespace"): _Namespace,
    ("collections", "OrderedDict"): collections.OrderedDict,
    # Protocols 0 and 1 make every object through these two.
    **{(module, "_reconstructor"): lambda *_: _Namespace() for module in ("copy_reg", "copyreg")},
    **{(module, "object"): None for module in ("__builtin__", "builtins")},
}


def read_infos(path: str | os.PathLike[str]) -> Infos:
    """The options and vocabulary. The rest of the file serves only to resume the peer's training."""
    with text.reading(path):
        data = Path(path).read_bytes()
    remedy = "Name the infos_*.pkl that was saved beside the weights."
    if data.startswith(text.ZIP_MAGIC):
        raise UserError(f"{path} is a zip, as PyTorch weights are. {remedy}")
    infos = safe_pickle.loads(data, _ALLOWED, str(path))
    match infos:
        case {"opt": _Namespace() as options, "vocab": dict(vocabulary)} if vocabulary:
            by_id = {str(number): word for number, word in vocabulary.items()}
        case _:
            raise UserError(f"{path} has no options and vocabulary (`opt` and `vocab`). {remedy}")
    words: list[Any] = [by_id.get(str(number)) for number in range(1, len(by_id) + 1)]
    if not all(isinstance(word, str) for word in words):
        raise UserError(f"{path} has a vocabulary that is not words numbered from 1. {remedy}")
    return Infos(vars(options), words)
