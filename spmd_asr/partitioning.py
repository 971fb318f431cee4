"""The device mesh, and the table that maps logical axes onto it. No other file names a mesh axis."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from spmd_asr import settings
from spmd_asr.errors import InputError

Axes = tuple[str | None, ...]
"""One logical name for each dimension of an array. None is never split."""

MESH_AXES = ("data", "fsdp", "tensor")
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),  # the model's width, in weights only: activations use fsdp for their rows
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "layers": (),
    "devices": MESH_AXES,
}

# Below this size a copy of the weights and Adam state (12 bytes a parameter) is cheaper than gathering weights.
_MOST_REPLICATED_PARAMETERS = 100_000_000


class MeshShape(NamedTuple):
    data: int
    fsdp: int
    tensor: int

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in zip(MESH_AXES, self, strict=True))


def choose_mesh_shape(
    wanted: settings.Mesh, device_count: int, axis_sizes: Mapping[str, Iterable[int]], parameter_count: int
) -> MeshShape:
    """Completes `wanted`: as little tensor parallelism as possible, and FSDP only for large models.

    `axis_sizes` gives, for each logical axis, the sizes in the model that its split must divide.
    """
    fixed = {axis: size for axis in MESH_AXES if (size := getattr(wanted, axis)) is not None}
    valid = [shape for shape in _shapes_of(device_count) if not _misfit(shape, axis_sizes)]
    matching = [shape for shape in valid if fixed.items() <= shape._asdict().items()]
    if matching:
        shard_weights = parameter_count > _MOST_REPLICATED_PARAMETERS
        return min(matching, key=lambda shape: (shape.tensor, shape.data if shard_weights else shape.fsdp))
    cause = _misfit(MeshShape(*(fixed.get(axis, 1) for axis in MESH_AXES)), axis_sizes)
    asked = ",".join(f"{axis}={size}" for axis, size in fixed.items())
    raise InputError(
        f"The mesh {asked} cannot be used: {cause or f'its axes must multiply to the {device_count} device(s) here'}. "
        f"Leave --mesh out, or give one of: {'; '.join(map(str, valid))}."
    )


def make_mesh(shape: MeshShape, devices: Sequence[jax.Device]) -> Mesh:
    """Lays the devices out to suit their links."""
    return jax.make_mesh(shape, MESH_AXES, (AxisType.Auto,) * 3, devices=devices)


def mesh_shape(mesh: Mesh) -> MeshShape:
    return MeshShape(*(mesh.shape[axis] for axis in MESH_AXES))


def batch_shards(mesh: Mesh) -> int:
    """Into how many parts the rows of a batch are split."""
    return math.prod(mesh.shape[axis] for axis in RULES["batch"])


def check_batch_size(binding: str, batch_size: int, mesh: Mesh, micro_batches: int = 1) -> None:
    unit = batch_shards(mesh) * micro_batches
    if batch_size % unit:
        below = batch_size // unit * unit
        times = f" times {micro_batches} accumulation steps" if micro_batches > 1 else ""
        raise InputError(
            f"{binding} is {batch_size}, but the mesh {mesh_shape(mesh)} splits rows {batch_shards(mesh)} way(s)"
            f"{times}. Use a multiple of {unit}, such as {below or unit} or {(below or unit) + unit}."
        )


def spec(axes: Axes) -> PartitionSpec:
    return PartitionSpec(*((RULES[axis] or None) if axis else None for axis in axes))


def sharding(mesh: Mesh, axes: Axes = ()) -> NamedSharding:
    """With no axes, a copy on every device."""
    return NamedSharding(mesh, spec(axes))


def constrain(array: jax.Array, axes: Axes) -> jax.Array:
    """Pins an array's layout on the mesh of `jax.set_mesh`. Without a mesh it does nothing."""
    if jax.sharding.get_abstract_mesh().empty:
        return array
    return jax.lax.with_sharding_constraint(array, spec(axes))


def per_shard(kernel: Callable[..., Any], axes: Axes) -> Callable[..., Any]:
    """Runs `kernel` on each device's own part of its arguments, all of which lead with `axes`, as do its results."""
    if jax.sharding.get_abstract_mesh().empty:
        return kernel
    return jax.shard_map(kernel, in_specs=spec(axes), out_specs=spec(axes), check_vma=False)


def local_rows(mesh: Mesh, batch_size: int) -> Sequence[int]:
    """The rows of a global batch that this process's devices hold, in order."""
    parts = sharding(mesh, ("batch",)).addressable_devices_indices_map((batch_size,)).values()
    return sorted({row for part in parts if part for row in range(batch_size)[part[0]]})


def global_batch(mesh: Mesh, batch_size: int, local: Mapping[str, np.ndarray]) -> dict[str, jax.Array]:
    """Puts this process's `local_rows` on its devices, as parts of global arrays."""
    rows = sharding(mesh, ("batch",))
    return {
        name: jax.make_array_from_process_local_data(rows, array, (batch_size, *array.shape[1:]))
        for name, array in local.items()
    }


def from_each_host(mesh: Mesh, value: np.ndarray) -> jax.Array:
    """[devices, ...]: each device holds its own host's `value`, whichever rows it shares with other hosts."""
    shape = (mesh.size, *value.shape)
    return jax.make_array_from_callback(shape, sharding(mesh, ("devices",)), lambda _: value[None])


def _shapes_of(device_count: int) -> list[MeshShape]:
    divisors = [size for size in range(1, device_count + 1) if device_count % size == 0]
    return [
        MeshShape(device_count // (fsdp * tensor), fsdp, tensor)
        for tensor, fsdp in itertools.product(divisors, repeat=2)
        if device_count % (fsdp * tensor) == 0
    ]


def _misfit(shape: MeshShape, axis_sizes: Mapping[str, Iterable[int]]) -> str | None:
    for logical_axis, sizes in axis_sizes.items():
        for mesh_axis, size in itertools.product(RULES[logical_axis], sizes):
            if size % getattr(shape, mesh_axis):
                return f"{mesh_axis}={getattr(shape, mesh_axis)} does not divide the model's '{logical_axis}' ({size})"
    return None
