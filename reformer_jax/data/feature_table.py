"""A split's features as one table that stays on the devices, so that a batch only has to name rows of it."""

import functools
from collections.abc import Iterable
from typing import SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from reformer_jax.data.dataset import Split
from reformer_jax.errors import UserError
from reformer_jax.runtime import ahead, files, hosts, signals, streams
from reformer_jax.runtime.sharding import Placement
from reformer_jax.scene import Scene

_ROWS_AT_ONCE = 4096
_MOST_OF_MEMORY = 0.75  # The step needs the rest.


class FeatureTable:
    """Row 0 is zeros, for padding and for hidden features. Every region with features follows, in order."""

    def __init__(self, split: Split) -> None:
        self._split, self._width = split, split.dataset.feature_dim
        self._starts = np.cumsum([1, *np.where(split.has_features, split.region_counts, 0)])

    def read(self, indices: Iterable[SupportsIndex]) -> list[Scene]:
        """Like `Split.read`, but each region's features are one number, its row in the table."""
        return [self._scenes[index] for index in indices]

    @functools.cached_property
    def _scenes(self) -> list[Scene]:
        scenes = list(self._split.annotations())
        numbers = np.arange(self._starts[-1], dtype=np.int32)[:, None]
        for index in np.flatnonzero(self._split.has_features):
            # Past the scene's checks, which would make floats of them.
            vars(scenes[index])["features"] = numbers[self._starts[index] : self._starts[index + 1]]
        return scenes

    def put(self, placement: Placement) -> Float[Array, "rows feature"]:
        """Each device gets an equal run of rows. A host reads only its own, a few thousand at a time."""
        share = -(-int(self._starts[-1]) // placement.size)
        shape, size = (share * placement.size, self._width), min(_ROWS_AT_ONCE, share)
        shards = []
        for device, index in placement.by_image.addressable_devices_indices_map(shape).items():
            self._check_room(device, share)
            with jax.default_device(device):  # Or it is made on the first device, and copied from there.
                shard = jnp.zeros((share, self._width), np.float16, device=device)
            first = (index and index[0].start) or 0
            offsets = [*range(0, share - size, size), share - size]
            runs = [range(first + offset, first + offset + size) for offset in offsets]
            parts = ahead.prefetch(self._rows, runs, files.in_bucket(self._split.dataset.path))
            shown = streams.progress(offsets, "loading features", "parts", shown=hosts.is_leader())
            for offset, part in zip(shown, parts, strict=True):
                signals.check()
                shard = _write(shard, part, offset).block_until_ready()
            shards.append(shard)
        return jax.make_array_from_single_device_arrays(shape, placement.by_image, shards)

    def _rows(self, rows: range) -> Float[np.ndarray, "rows feature"]:
        part = np.zeros((len(rows), self._width), np.float16)
        images = np.flatnonzero((self._starts[1:] > rows.start) & (self._starts[:-1] < rows.stop))
        scenes = self._split.read(images, regions_only=True)
        for start, scene in zip(self._starts[images] - rows.start, scenes, strict=True):
            if scene.features is not None:
                inside = scene.features[max(-start, 0) : len(rows) - start]
                part[max(start, 0) :][: len(inside)] = inside
        return part

    def _check_room(self, device: jax.Device, rows: int) -> None:
        memory, needed = device.memory_stats() or {}, 2 * rows * self._width
        room = _MOST_OF_MEMORY * memory.get("bytes_limit", np.inf) - memory.get("bytes_in_use", 0)
        if needed > room:
            raise UserError(
                f"The features of {self._split.dataset.path} take {needed / 1e9:.1f} GB of each device, which has "
                f"room for {max(room, 0) / 1e9:.1f}. Use more devices, or --config.data.on_devices=False."
            )


@functools.partial(jax.jit, donate_argnums=0)
def _write(shard: Array, part: np.ndarray, offset: int) -> Array:
    return lax.dynamic_update_slice_in_dim(shard, part, offset, axis=0)


def look_up(
    table: Float[Array, "rows feature"], numbers: Int[Array, "batch regions 1"], placement: Placement
) -> Float[Array, "batch regions feature"]:
    """Every device fills in the rows that it holds for the whole batch, and each gets the sum for its images."""
    axes, spec = placement.mesh.axis_names, placement.by_image.spec

    def local(shard: Array, own: Array) -> Array:
        places = lax.all_gather(own[..., 0], axes, tiled=True) - lax.axis_index(axes) * len(shard)
        is_here = (places >= 0) & (places < len(shard))
        # As integers, a sum with zeros keeps every bit.
        bits = lax.bitcast_convert_type(jnp.take(shard, places, axis=0, mode="clip"), jnp.uint16)
        bits = lax.psum_scatter(jnp.where(is_here[..., None], bits, 0).astype(jnp.uint32), axes, tiled=True)
        return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16)

    return jax.shard_map(local, mesh=placement.mesh, in_specs=(spec, spec), out_specs=spec)(table, numbers)
