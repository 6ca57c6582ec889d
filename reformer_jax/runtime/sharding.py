"""Where arrays live: images are split over all devices, and weights over the `fsdp` axis."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int, PyTree

from reformer_jax.errors import UserError

_AXES = ("data", "fsdp")


@dataclasses.dataclass(frozen=True)
class Placement:
    """A mesh, and the three ways in which arrays lie on it."""

    mesh: Mesh

    @classmethod
    def of(cls, data: int = -1, fsdp: int = 1, devices: Sequence[Any] | None = None) -> "Placement":
        """`data = -1` takes all the devices that `fsdp` leaves."""
        devices = devices or jax.devices()
        if (len(devices) // fsdp if data == -1 else data) * fsdp != len(devices):
            raise UserError(
                f"mesh.data = {data} times mesh.fsdp = {fsdp} does not make the {len(devices)} "
                f"device(s) here. Choose an fsdp that divides {len(devices)}, and leave mesh.data at -1."
            )
        return cls(Mesh(device_grid(devices, fsdp), _AXES, axis_types=(AxisType.Auto,) * 2))

    @property
    def size(self) -> int:
        return self.mesh.size

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    @property
    def by_image(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(_AXES))

    @property
    def everywhere(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def of_state(self, state: PyTree) -> PyTree:
        """Splits each matrix along the first axis that `fsdp` divides. Vectors are too small to matter."""

        def sharding(array: Any) -> NamedSharding:
            ways = self.mesh.shape["fsdp"]
            axes = [axis for axis, size in enumerate(array.shape) if size % ways == 0]
            if ways == 1 or array.ndim < 2 or not axes:
                return self.everywhere
            return NamedSharding(self.mesh, PartitionSpec(*[None] * axes[0], "fsdp"))

        return jax.tree.map(sharding, state)

    def per_device(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Runs `function(shared, images)` on each device's own images, with no traffic between devices.

        A decoding loop then ends on each device when that device's captions do.
        """
        specs = PartitionSpec(), self.by_image.spec
        return jax.shard_map(function, mesh=self.mesh, in_specs=specs, out_specs=specs[1], check_vma=False)

    @functools.cache  # noqa: B019 (a process has one or two placements)
    def local_rows(self, batch_size: int) -> Int[np.ndarray, " rows"]:
        """The rows of a global batch that belong to this host."""
        slices = self.by_image.addressable_devices_indices_map((batch_size,)).values()
        return np.unique(np.concatenate([np.arange(batch_size)[index] for index in slices]))

    def put_rows(self, local: PyTree) -> PyTree:
        """The global batch of which `local` is this host's rows."""
        if jax.process_count() == 1:
            return jax.device_put(local, self.by_image)
        return jax.tree.map(lambda rows: jax.make_array_from_process_local_data(self.by_image, rows), local)

    def get_rows(self, batch: PyTree) -> PyTree:
        """This host's rows of a global batch."""

        def rows(array: jax.Array) -> np.ndarray:
            shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
            return np.concatenate([jax.device_get(shard.data) for shard in shards])

        return jax.tree.map(rows, batch)

    def put_state(self, state: PyTree, shardings: PyTree | None = None) -> PyTree:
        """Places NumPy arrays that every host has. Those on the devices already stay."""

        def put(array: Any, sharding: NamedSharding) -> jax.Array:
            if isinstance(array, jax.Array):
                return array
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return jax.tree.map(put, state, self.of_state(state) if shardings is None else shardings)

    def get_state(self, state: PyTree) -> PyTree:
        """Whole NumPy arrays, on every host."""
        return jax.device_get(jax.jit(_identity, out_shardings=self.everywhere)(state))


def device_grid(devices: Sequence[Any], fsdp: int) -> np.ndarray:
    """Devices by data and fsdp. `jax.make_mesh` refuses several slices, and each GPU host counts as one."""
    slices: dict[int, list[Any]] = {}
    for device in devices:
        slices.setdefault(getattr(device, "slice_index", 0), []).append(device)
    parts = [slices[index] for index in sorted(slices)]
    if any(len(part) % fsdp for part in parts):
        return np.concatenate(parts).reshape(-1, fsdp)
    arranged = functools.partial(mesh_utils.create_device_mesh, allow_split_physical_axes=True)
    return np.concatenate([arranged((len(part) // fsdp, fsdp), part) for part in parts])


def _identity(x: Any) -> Any:
    return x
