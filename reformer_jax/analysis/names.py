"""Labels and predicates that the results and the references spell differently."""

import collections
import logging
import os
from collections.abc import Collection, Mapping, Sequence

from reformer_jax.metrics import graphs
from reformer_jax.scene import Scene, name_key

_logger = logging.getLogger(__name__)
_MANY_UNUSED = 0.05  # A share of the true relations' names.


class Names:
    """The renamings of a name table, or of the model that was trained with one."""

    def __init__(self, source: str | os.PathLike[str] | None = None) -> None:
        self._new = {(kind, old): new for kind, old, new in _renamings(source)} if source else {}

    def of(self, kind: str, name: str) -> str:
        return self._new.get((kind, name_key(name)), name)

    def scene(self, scene: Scene) -> Scene:
        if not self._new or not scene.relations:
            return scene
        return scene.replace(
            labels=[self.of("label", name) for name in scene.labels or ()],
            relations=[r._replace(predicate=self.of("predicate", r.predicate)) for r in scene.relations],
        )

    def triplets(self, counts: Mapping[graphs.Triplet, int]) -> collections.Counter[graphs.Triplet]:
        renamed = collections.Counter[graphs.Triplet]()
        for triplet, count in counts.items():
            subject, predicate, target = map(name_key, map(self.of, ("label", "predicate", "label"), triplet))
            renamed[subject, predicate, target] += count
        return renamed

    def warn_of_foreign(
        self,
        name: str,
        predictions: Sequence[Scene],
        truths: Sequence[Scene],
        training: Collection[graphs.Triplet],
    ) -> None:
        """A recall that is low because of two vocabularies says nothing of the graphs."""
        predicted, true = (
            [t for scene in side for t in graphs.triplets(scene)] for side in (predictions, truths)
        )
        for kind, places in {"labels": (0, 2), "predicates": (1,)}.items():
            ours, theirs, trained = (
                collections.Counter(triplet[place] for triplet in side for place in places)
                for side in (predicted, true, training)
            )
            used, known = set(ours), {*theirs, *trained}
            if kind == "labels":
                used |= {name_key(label) for scene in predictions for label in scene.labels or ()}
                known |= {name_key(label) for scene in truths for label in scene.labels or ()}
            foreign = [word for word, _ in ours.most_common() if word not in known]
            unused = [word for word, _ in theirs.most_common() if word not in used]
            share = sum(theirs[word] for word in unused) / max(theirs.total(), 1)
            # Any model leaves rare predicates out. Labels that vanish may have been merged into others.
            many = share > _MANY_UNUSED
            differ = (many or not self._new) if foreign else (many and kind == "labels")
            if not (ours and unused and differ):
                continue
            if share == 1:
                example = f"{min(ours)!r} against {unused[0]!r}"
                problem = f"shares no {kind} with the references ({example}), so nothing can be hit"
            else:
                problem = f"never uses {share:.0%} of the references' {kind} by count ({_some(unused)})"
                problem += f", and has some that they lack ({_some(foreign)})" * bool(foreign)
            _logger.warning(
                "%s %s. If the model renames %s (data.names), give --names that model or its table.",
                name,
                problem,
                kind,
            )


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:4])) + ", ..." * (len(names) > 4)


def _renamings(source: str | os.PathLike[str]) -> Sequence[tuple[str, str, str]]:
    # Both import JAX, which scoring otherwise does without.
    from reformer_jax.formats.names import read_names
    from reformer_jax.inference.folder import read_card

    is_table = os.fspath(source).lower().endswith(".csv") or os.path.isfile(source)
    return read_names(source) if is_table else read_card(source).names
