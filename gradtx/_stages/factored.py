"""Adafactor's second moment, kept as the means of a matrix's rows and columns."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx._compute.arithmetic import divide, sqrt, square
from gradtx._compute.norms import mean_square
from gradtx._compute.sharding import require_whole, zeros_like
from gradtx._core.decay import Decay
from gradtx._core.leaf import Leaf
from gradtx._core.state import Moment, SlotFunction, State
from gradtx._core.transformation import Transformation
from gradtx._inputs.checks import Storage
from gradtx._stages.moments import edit


def _factored_axes(x: Array, min_size: int | None) -> tuple[int, int] | None:
    """The two longest axes, the longer first, if both are worth factoring."""
    order = np.argsort(x.shape, kind="stable").tolist()
    if min_size is None or x.ndim < 2 or x.shape[order[-2]] < min_size:
        return None
    return order[-1], order[-2]


def _first_means(param: Array, which: int, min_size: int | None) -> Array | None:
    axes = _factored_axes(param, min_size)
    return axes and zeros_like(param, param.real.dtype).sum(axes[which])


def _unfactored(param: Array, min_size: int | None) -> Moment | None:
    return None if _factored_axes(param, min_size) else Moment(squares=True)


def _scale_by_factored_rms(
    leaf: Leaf, state: State, exponent: Array, offset: Array, eps: Array, min_size: int | None
) -> Array:
    # The decay only sets the length of a window, so float32 serves every dtype.
    age = jnp.maximum(leaf.count.astype(eps.dtype) + 1 - offset, 1).astype(jnp.float32)
    keep = 1 - age ** -exponent.astype(jnp.float32)
    decay = Decay(keep.astype(eps.dtype), rate=(1 - keep).astype(eps.dtype))
    if not (axes := _factored_axes(leaf.gradient, min_size)):
        state.nu = decay.average(state.nu, square(leaf.gradient) + eps)
        return divide(leaf.direction, sqrt(state.nu))
    require_whole(leaf.gradient)
    state.rows = decay.average(state.rows, mean_square(leaf.gradient, axes[0]) + eps)
    state.columns = decay.average(state.columns, mean_square(leaf.gradient, axes[1]) + eps)
    rows, columns = jnp.expand_dims(state.rows, axes[0]), jnp.expand_dims(state.columns, axes[1])
    overall = sqrt(rows.mean(axes[1], keepdims=True))
    return leaf.direction * divide(overall, sqrt(rows)) * divide(1, sqrt(columns))


def scale_by_factored_rms(
    exponent: Any, offset: Any, eps: Any, min_size: int | None, storage: Storage
) -> Transformation:
    """Factors the leaves that have two axes of at least `min_size`, or none for `None`."""
    state = {
        "rows": SlotFunction(_first_means, (0, min_size)),
        "columns": SlotFunction(_first_means, (1, min_size)),
        "nu": SlotFunction(_unfactored, (min_size,)),
    }
    settings = {"exponent": exponent, "offset": offset, "eps": eps, "min_size": min_size}
    return edit(_scale_by_factored_rms, state, storage, squares_gradient=True, **settings)
