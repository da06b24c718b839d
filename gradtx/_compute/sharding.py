"""What rules need to know about devices and meshes. JAX's partitioner does the rest."""

import math
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from gradtx._inputs.checks import InputError, is_traced
from gradtx._inputs.leaves import is_box, rebox, unbox

AxisName: TypeAlias = Hashable | tuple[Hashable, ...] | None


def mesh_of(x: Any) -> Any:
    return jax.typeof(x).sharding.mesh


def computable(x: Any) -> Any:
    """`x` in device memory and without `reduced` or `unreduced` axes, as arithmetic needs it."""
    if not (is_traced(x) or isinstance(getattr(x, "sharding", None), NamedSharding)):
        return x
    typed = jax.typeof(x)
    if typed.memory_space is jax.memory.Space.Host and is_traced(x):
        x = jax.device_put(x, jax.memory.Space.Device)
    if (spec := typed.sharding.spec).reduced or spec.unreduced:
        x = jax.sharding.reshard(x, NamedSharding(mesh_of(x), PartitionSpec(*spec.partitions)))
    return x


def zeros_like(param: Array, dtype: Any) -> Array:
    """Zeros that are sharded as `param` is."""
    zeros = jnp.zeros_like(param, dtype=dtype)
    if is_traced(param):
        # Under auto axes only a data dependence carries the sharding. XLA then folds it away.
        return jnp.where(False, jnp.real(param).astype(dtype), zeros)
    return zeros


def onto_mesh(state: Any, params: Any) -> Any:
    """Replicates the parts of `state` that are not yet on the mesh of `params`, such as counts.

    Orbax restores an array where its template lies, and one device would then clash with the mesh.
    """

    def placed(x: Any) -> bool:
        return not is_traced(x) and isinstance(getattr(x, "sharding", None), NamedSharding)

    mesh = next((x.sharding.mesh for x in params if placed(x)), None)
    if mesh is None:
        return state
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(
        lambda x: x if is_traced(x) or placed(x) else jax.device_put(x, whole), state
    )


def spec_of(x: Any) -> PartitionSpec:
    """The part of the sharding of `x` that its type shows: that over explicit axes."""
    return jax.typeof(x).sharding.spec


def spec_for(shape: tuple[int, ...], like: Array) -> PartitionSpec:
    """The spec of `like` for an array of its rank, on those axes of `shape` that it divides."""

    def shards(names: Any) -> int:
        return math.prod(mesh_of(like).shape[name] for name in jax.tree.leaves(names))

    pairs = zip(shape, spec_of(like), strict=True)
    return PartitionSpec(*(None if n % shards(names) else names for n, names in pairs))


def boxed(box: Any, stored: Any) -> Any:
    """A stored moment, with its parameter's sharding metadata on each part that it suits."""
    if not is_box(box):
        return stored
    param = unbox(box)
    known = max(mesh_of(param).size, jax.sharding.get_abstract_mesh().size)
    possible = range(1, (known or jax.device_count()) + 1)
    counts = [n for n in possible if known % n == 0]

    def fitted(part: Array) -> Any:
        pairs = zip(part.shape, param.shape, strict=True)
        fits = [all(size % n == 0 for n in counts if whole % n == 0) for size, whole in pairs]
        if all(fits) or known:
            return rebox(box, part) if all(fits) else part
        if not hasattr(box, "names"):
            return part
        # Linen's box is part of the checkpoint, so it stays, without the axes that do not fit.
        names = tuple(name if fit else None for name, fit in zip(box.names, fits, strict=False))
        return rebox(box, part).replace(names=names)

    return jax.tree.map(fitted, stored)


def sharded_like(x: Array, like: Array) -> Array:
    """`x`, split over any explicit axes as `like` is."""
    same = not mesh_of(like).explicit_axes or spec_of(x) == spec_of(like)
    return x if same else jax.sharding.reshard(x, jax.typeof(like).sharding)


def idle_axes(x: Array) -> tuple[Any, ...]:
    """The explicit axes of the mesh, if `x` is known to be the same on all of them."""
    return () if any(spec_of(x)) else tuple(mesh_of(x).explicit_axes)


def share_out(stack: Array, axes: tuple[Any, ...]) -> Array:
    """Splits the first axis of `stack` over as many of these mesh axes as divide it."""
    used, left = list[Any](), len(stack)
    for name in axes:
        if left % (size := mesh_of(stack).shape[name]) == 0:
            used, left = [*used, name], left // size
    return jax.lax.with_sharding_constraint(stack, PartitionSpec(tuple(used))) if used else stack


def keep_whole(x: Array, axes: int) -> Array:
    """Keeps the partitioner from splitting the last `axes` axes of `x`."""
    if not mesh_of(x).auto_axes:
        return x
    spec = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * (x.ndim - axes), *[None] * axes)
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh_of(x), spec))


def partitioned(
    function: Callable[..., Any], like: Array, specs: Callable[[], Any]
) -> Callable[..., Any]:
    """`function`, left to the partitioner even if `like` has explicit axes.

    So no rule has to say how its products and reshapes are sharded. `specs` gives the results'.
    """
    mesh = mesh_of(like)
    if not mesh.explicit_axes:
        return function

    def wrapper(*args: Any) -> Any:
        out = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs())
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out)(
                *args
            )

    return wrapper


def varying_axes(x: Array) -> list[Hashable]:
    """The axes of a surrounding `shard_map` over which `x` differs."""
    return sorted(jax.typeof(x).manual_axis_type.varying, key=str)


def shard_axes(x: Array, axis_name: AxisName) -> tuple[Hashable, ...]:
    """The axes of a surrounding `shard_map` or `pmap` over which a sum of `x` must continue."""
    given = () if axis_name is None else axis_name if isinstance(axis_name, tuple) else (axis_name,)
    varying = varying_axes(x)
    if missing := [name for name in varying if name not in given]:
        names = (*given, *missing) if given or missing[1:] else missing[0]
        raise InputError(
            f"a leaf differs between the shards of {missing}, so its norm would be that of one "
            f"shard. If the leaf is split over them, pass axis_name={names!r}. "
            "If each holds the gradient of its own batch, average them first with lax.pmean."
        )

    # Without such types, as under pmap, not even the index of an axis varies over it.
    return tuple(n for n in given if n in varying or n not in varying_axes(lax.axis_index(n)))


def require_whole(x: Array) -> None:
    """Refuses one shard of a leaf, for rules that need all of it."""
    if varying := varying_axes(x):
        raise InputError(
            f"a leaf differs between the shards of {varying}, but this rule needs whole leaves. "
            "Call update outside shard_map, where jit partitions it. If each shard holds the "
            "gradient of its own batch, average them first with lax.pmean."
        )
