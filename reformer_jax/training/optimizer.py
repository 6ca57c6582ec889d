"""Adam, and the learning-rate schedules of the papers and the presets."""

import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float, Int

from reformer_jax.config import StageConfig


def learning_rate(stage: StageConfig, steps: int, steps_per_epoch: int) -> optax.Schedule:
    """A function of the number of updates already made. Every schedule warms up linearly to its peak."""
    warmup = max(stage.warmup_steps, 1)
    if stage.schedule == "linear":
        warmup = min(warmup, max(steps // 2, 1))

    def rate(done: Int[Array, ""]) -> Float[Array, ""]:
        step = jnp.asarray(done + 1, jnp.float32)
        decays: dict[str, Array | float] = {
            "inverse_sqrt": jnp.sqrt(warmup / step),  # Vaswani et al., eq. 3
            "linear": (steps + 1 - step) / (steps + 1 - warmup),
            "constant": 1.0,
            "staircase": 0.8 ** (done // (3 * steps_per_epoch)),  # ORT's self-critical stage
        }
        return stage.learning_rate * jnp.minimum(step / warmup, decays[stage.schedule])

    return rate  # type: ignore[return-value]


def optimizer(stage: StageConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Only matrices decay."""
    return optax.chain(
        optax.clip(stage.clip_value) if stage.clip_value else optax.identity(),
        optax.clip_by_global_norm(stage.clip_norm) if stage.clip_norm else optax.identity(),
        optax.adamw(
            schedule,
            b2=stage.beta2,
            eps=1e-9,
            weight_decay=stage.weight_decay,
            mask=lambda weights: {name: array.ndim > 1 for name, array in weights.items()},
        ),
    )
