"""Reading an array of any rank as a stack of matrices."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx._compute.arithmetic import divide, sqrt, square
from gradtx._compute.sharding import require_whole


@dataclasses.dataclass(frozen=True, init=False)
class MatrixAxes:
    """Which axes of a weight are its inputs and its outputs. Any others stack separate matrices.

    Example:
        >>> scanned_attention_query = gradtx.MatrixAxes(inputs=1, outputs=(2, 3))
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def __init__(self, inputs: int | Sequence[int], outputs: int | Sequence[int]) -> None:
        for name, axes in (("inputs", inputs), ("outputs", outputs)):
            object.__setattr__(self, name, tuple(np.ravel(axes).tolist()))


def fits(axes: MatrixAxes, rank: int) -> bool:
    named = (*axes.inputs, *axes.outputs)
    inside = all(isinstance(k, int) and -rank <= k < rank for k in named)
    return (
        inside
        and bool(axes.inputs and axes.outputs)
        and len({k % rank for k in named}) == len(named)
    )


def _groups(axes: MatrixAxes, rank: int) -> tuple[list[int], list[int], list[int]]:
    inputs, outputs = [k % rank for k in axes.inputs], [k % rank for k in axes.outputs]
    return [k for k in range(rank) if k not in inputs + outputs], inputs, outputs


def matrix_shape(shape: Sequence[int], axes: MatrixAxes) -> tuple[int, ...]:
    """The stacking axes, then the fan-in and the fan-out."""
    stack, inputs, outputs = ([shape[k] for k in group] for group in _groups(axes, len(shape)))
    return (*stack, math.prod(inputs), math.prod(outputs))


def _order(axes: MatrixAxes, rank: int) -> list[int]:
    return [k for group in _groups(axes, rank) for k in group]


def as_matrices(x: Array, axes: MatrixAxes) -> Array:
    require_whole(x)
    return x.transpose(_order(axes, x.ndim)).reshape(matrix_shape(x.shape, axes))


def as_leaf(matrices: Array, axes: MatrixAxes, like: Array) -> Array:
    order = _order(axes, like.ndim)
    return matrices.reshape([like.shape[k] for k in order]).transpose(np.argsort(order).tolist())


def adjoint(x: Array) -> Array:
    return jnp.conj(x).mT


def matmul(a: Array, b: Array) -> Array:
    """The product in true float32. By default accelerators round to 11 bits or fewer."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def peak(matrices: Array) -> Array:
    """The largest magnitude in each matrix."""
    return lax.stop_gradient(jnp.abs(matrices).max((-2, -1), keepdims=True))


def with_norm_of(model: Array, matrices: Array) -> Array:
    """Each of `matrices`, scaled to the Frobenius norm of its counterpart in `model`."""
    matrices = divide(matrices, peak(matrices))
    wanted, found = (sqrt(square(x).sum((-2, -1), keepdims=True)) for x in (model, matrices))
    return matrices * divide(wanted, found)
