"""The second stage: the whole model learns captions, and keeps its graph."""

import functools
import math
from typing import Any

from etils import epath
from flax import nnx

from reformer_jax.data.batches import Batch, CaptionBatches, GraphBatches
from reformer_jax.data.feature_table import FeatureTable
from reformer_jax.data.order import Order
from reformer_jax.data.pairs import PairTargets
from reformer_jax.data.regions import round_up
from reformer_jax.errors import UserError
from reformer_jax.inference.evaluation import Evaluation
from reformer_jax.inference.folder import Trained
from reformer_jax.model.encoder import Encoded
from reformer_jax.model.network import Network, Weights
from reformer_jax.training.planning import cards as growth
from reformer_jax.training.stages import Batches, Earlier, Scores, Stage, inferred_labels, losses


class Captions(Stage):
    """Minimises L_c + relation_weight * L_r (ReFormer eq. 12), and keeps the weights with the best CIDEr-D.

    L_r comes from the labels that the model of the first stage infers for the captioned images, and from a
    share of true graphs.
    """

    name, role, teaches = "captions", "captions", "captions"
    uses_references = False
    inferred: PairTargets | None = None

    @property
    def keeps_graph(self) -> bool:
        return (
            "relations" in self.card.outputs
            and self.config.relation_weight > 0
            and not self.config.freeze_encoder
        )

    @property
    def _sees_true_graphs(self) -> bool:
        return self.keeps_graph and self.config.graph_batch_share > 0 and "graphs" in self.sources

    def grow(self, before: Stage | None) -> None:
        if before and before.role == self.role:
            return
        config = self.config
        if config.freeze_encoder and not self.card.outputs:
            raise UserError(
                "freeze_encoder would freeze an untrained encoder. Run the relations stage first, or set init_from."
            )
        if self.keeps_graph and not config.inferred_labels.force:
            inferred_labels.check_teacher(self.card, self.source)
        card = growth.with_inputs(self.card, self.source, config, self.glove, self.sources)
        if self._sees_true_graphs:
            card = growth.with_graphs(card, self.sources["graphs"], config)
        self.card = growth.with_words(card, self.source, config)

    def needs(self, earlier: Earlier) -> list[Trained]:
        """The model before it, and the teacher of its relation labels."""
        teacher = [earlier.get("relations") or earlier["init_from"]] if self.keeps_graph else []
        return [*super().needs(earlier), *teacher]

    def prepare(self, earlier: Earlier, workdir: epath.Path) -> None:
        super().prepare(earlier, workdir)
        if self.keeps_graph:
            card, weights = self.needs(earlier)[-1]
            teacher = Trained(card.replace(max_regions=self.card.max_regions), weights)
            # What a set without features taught, the teacher knows only without them.
            with_features = not ("graphs" in self.sources and self.sources["graphs"].mixes_inputs)
            self.inferred = inferred_labels.stored_or_inferred(
                workdir,
                self.model(teacher),
                teacher.digest,
                self.source.train,
                self.config.inferred_labels,
                with_features,
            )

    @functools.cached_property
    def _captions(self) -> CaptionBatches:
        source, size, seed = self.source, self.settings.batch_size, [self.seed, 1]
        return CaptionBatches(
            source.train,
            source.corpus,
            self.card,
            self.config.data,
            size,
            seed,
            self.inferred,
            self.uses_references,
            self.draws,
        )

    @property
    def _graph_count(self) -> int:
        return math.ceil(self.settings.batch_size * self.config.graph_batch_share)

    @functools.cached_property
    def _graphs(self) -> GraphBatches:
        # One shape, or every caption shape would compile once more for each.
        return self._graph_batches(self.sources["graphs"].seen_by(self.card), self._graph_count, buckets=1)

    @property
    def order(self) -> Order:
        return self._captions.order

    def batches(self, step: int) -> Batches:
        rows, parts = self.placement.local_rows, self.placement.size * self.settings.microbatches
        graphs = (
            self._graphs(step, rows(round_up(self._graph_count, parts))) if self._sees_true_graphs else None
        )
        return Batches(self._captions(step, rows(self.settings.batch_size)), graphs)

    @property
    def tables(self) -> tuple[FeatureTable | None, FeatureTable | None]:
        return self._captions.table, self._graphs.table if self._sees_true_graphs else None

    def loss(self, network: Network, batches: Batches, constants: Any, rngs: nnx.Rngs) -> losses.Terms:
        (batch, graphs), weight = batches, self.config.relation_weight
        assert batch is not None
        encoded, terms = self._caption_terms(network, batch, constants, rngs)
        terms |= {
            f"inferred_{name}": term
            for name, term in losses.graph_terms(network, encoded, batch, weight).items()
        }
        if graphs is not None:
            terms |= losses.graph_terms(network, network.encoder(graphs.regions, rngs), graphs, weight)
        return terms | self._users_loss(network, encoded, batch)

    def _caption_terms(
        self, network: Network, batch: Batch, constants: Any, rngs: nnx.Rngs
    ) -> tuple[Encoded, losses.Terms]:
        assert batch.captions is not None
        encoded = network.encoder(batch.regions, rngs)
        logits = network.decoder(network.decoder.memory(encoded), batch.captions, rngs).logits
        total = losses.caption_loss(logits, batch.captions, self.config.captions.label_smoothing)
        return encoded, {"caption_loss": losses.Term(total, batch.captions.mask.sum())}

    @property
    def frozen(self) -> tuple[str, ...]:
        return ("encoder.",) * self.config.freeze_encoder + ("relation_head.",) * (not self.keeps_graph)

    def validate(self, weights: Weights) -> tuple[float | None, Scores]:
        evaluation = Evaluation(self.model(Trained(self.card, weights)))
        scores = self._graph_scores(evaluation)
        if (split := self.source.held_out("val")) is not None:
            scores |= evaluation.captions(split)
        return scores.get("CIDEr-D"), scores
