"""Adding updates to params."""

import jax
from jax import Array

from gradtx._compute.batching import map_shared
from gradtx._inputs.checks import blame
from gradtx._inputs.leaves import Leaves, Tree, rebox, unbox
from gradtx._precision.rounding import cast, is_inexact


@jax.jit(inline=True)
def _add_all(params: list[Array], updates: list[Array]) -> list[Array]:
    def add(param: Array, update: Array) -> Array:
        wider = max(param.dtype, update.dtype, key=lambda x: (is_inexact(x), x.itemsize))
        return cast(cast(param, wider) + cast(update, wider), param.dtype)

    return map_shared(add, list(zip(params, updates, strict=True)), (x.shape for x in params))


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Adds `updates` to `params`, keeping each dtype. A `None` update leaves its leaf as it is.

    A `jax.Ref` is updated in place.
    """
    leaves = Leaves(params)
    with blame("apply_updates"):
        steps = leaves.match(updates, "update")
    moved = [i for i, step in enumerate(steps) if step is not None and leaves.arrays[i] is not None]
    sums = _add_all([leaves.arrays[i] for i in moved], [steps[i] for i in moved])
    new = list(leaves.raw)
    for i, value in zip(moved, sums, strict=True):
        if isinstance(ref := unbox(new[i]), jax.Ref):
            ref[...] = value
        else:
            new[i] = rebox(new[i], value)
    return leaves.treedef.unflatten(new)
