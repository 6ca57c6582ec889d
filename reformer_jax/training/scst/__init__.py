"""The last stage: self-critical sequence training (Rennie et al. 2017), within one compiled step."""

import functools
from types import ModuleType
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jaxtyping import Float

from reformer_jax.config import ScstConfig, chosen
from reformer_jax.data.batches import Batch
from reformer_jax.data.regions import round_up
from reformer_jax.errors import UserError
from reformer_jax.model.attention import Memory
from reformer_jax.model.decoder import Decoder
from reformer_jax.model.encoder import Encoded
from reformer_jax.model.inputs import END
from reformer_jax.model.network import Network
from reformer_jax.training.scst import fast, policy
from reformer_jax.training.scst.ngrams import NgramTable
from reformer_jax.training.scst.reward import Samples, cider_d, through_end
from reformer_jax.training.stages.captions import Captions
from reformer_jax.training.stages.losses import Term, Terms


class SelfCritical(Captions):
    """The second stage, with the policy gradient of a reward in place of L_c. `policy` has the method."""

    @property
    def _settings(self) -> ScstConfig:
        return cast(ScstConfig, self.plan.settings)

    @property
    def method(self) -> policy.Method:
        scst, corpus = self._settings, self.plan.source.corpus
        # Samples are about as long as the references, which may be far shorter than `max_words`.
        usual = scst.samples * (np.diff(corpus.caption_starts).mean() + 1)
        widths = {round_up(int(1.1 * usual * 1.25**i), 4) for i in range(self.plan.batching.buckets - 1)}
        return policy.Method(
            scst.samples, scst.baseline == "greedy", scst.decoder_dropout, tuple(sorted(widths))
        )

    def best_by(self, scores: dict[str, float]) -> float | None:
        """CIDEr-D cannot judge a reward of the user's, so with one the last weights are kept."""
        return None if callable(self._settings.reward) else super().best_by(scores)

    def _caption_terms(
        self, network: Network, batch: Batch, constants: Any, rngs: nnx.Rngs
    ) -> tuple[Encoded, Terms]:
        assert batch.references is not None
        scst, method = self._settings, self.method
        path = fast if fast.fits(network.decoder, method) else policy
        encoded = network.encoder(batch.regions, rngs if scst.encoder_dropout else None)
        memory = network.decoder.memory(encoded)
        explore = self.plan.placement.per_device(functools.partial(self._explore, path))
        drawn, rewards = explore(*lax.stop_gradient(((network.decoder, constants), (memory, batch))))
        tokens, reward = through_end(drawn.tokens[:, : scst.samples]), rewards[:, : scst.samples]
        advantage = policy.advantages(rewards, method)

        statistics = {"reward": reward, "advantage": abs(advantage), "length": tokens > END}
        if scst.baseline == "greedy":  # The mean of the others always averages to the reward itself.
            statistics["baseline"] = reward - advantage
        terms = {
            name: Term(values.sum(dtype=jnp.float32), reward.size, weight=0)
            for name, values in statistics.items()
        }
        # Per token, like L_c, but by the references' mean length, which is known before sampling.
        is_token = batch.references >= 0
        expected_tokens = reward.size * is_token.sum() / jnp.maximum(is_token[..., 0].sum(), 1)

        def rescore(decoder: Decoder, images: tuple[Any, ...]) -> Float[Array, "batch samples"]:
            return path.rescore(decoder, *images, method)

        # The key of the dropout masks holds the images' seeds, which thus stay on their devices.
        scoring = self.plan.placement.per_device(rescore) if method.dropout else rescore
        total = policy.loss(advantage, scoring(network.decoder, (memory, batch.seeds, drawn)))
        return encoded, terms | {"scst_loss": Term(total, expected_tokens)}

    def _explore(
        self, path: ModuleType, shared: tuple[Decoder, NgramTable], images: tuple[Memory, Batch]
    ) -> tuple[Any, Float[Array, "batch captions"]]:
        """One device's samples with their rewards, and last the greedy caption if that is the baseline."""
        (decoder, table), (memory, batch), scst = shared, images, self._settings
        assert batch.references is not None and batch.seeds is not None
        drawn = path.roll_out(decoder, memory, batch.seeds, self.method)
        tokens = through_end(drawn.tokens)
        cider = cider_d(table, tokens, batch.references, batch.references[..., 0] >= 0)
        reward = chosen(scst.reward, lambda samples: samples.cider_d)
        rewards = jnp.asarray(
            reward(Samples(tokens, cider, batch.references, batch.regions, self.plan.card)), jnp.float32
        )
        if rewards.shape != cider.shape:
            raise UserError(
                f"scst.reward gave the shape {rewards.shape}. Give one number a caption, {cider.shape} here."
            )
        return drawn, rewards
