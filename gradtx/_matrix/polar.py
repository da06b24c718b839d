"""The polar factor of a matrix, by odd polynomials of its singular values."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx._compute.arithmetic import divide, sqrt, square
from gradtx._routing.axes import adjoint, matmul, peak

Polynomial: TypeAlias = tuple[float, ...]
"""The coefficients of x, x³, x⁵ and so on."""

ORIGINAL: Polynomial = (3.4445, -4.7750, 2.0315)
_CUSHION = 0.02407327
_SAFETY = 1.01
_GROWTH_PER_GRAM = 1200
"""Passes that lift small values more than this blow up a float32 Gram matrix's rounding errors."""


def _flattest(low: float, high: float, powers: np.ndarray) -> np.ndarray:
    """The polynomial in `powers` that is nearest to 1 on [low, high], by Remez's exchange."""
    # On a narrower interval the system is singular, and the answer no longer changes.
    low = min(low, high * (1 - (1e-3 if len(powers) == 3 else 4e-2)))
    points, signs = np.linspace(low, high, len(powers) + 1), (-1) ** np.arange(len(powers) + 1)
    for _ in range(20):
        system = np.column_stack([points[:, None] ** powers, signs])
        row = np.linalg.solve(system, np.ones(len(points)))[:-1]
        points[1:-1] = np.sqrt(np.sort(np.roots((row * powers)[::-1]).real))
    return row


@functools.cache
def polar_express(passes: int, low: float = 1e-3, degree: int = 5) -> tuple[Polynomial, ...]:
    """The polynomials that together bring [low, 1] nearest to 1 (arXiv 2505.16932)."""
    powers, high, table = np.arange(1, degree + 1, 2), 1.0, []
    for k in range(passes):
        row = _flattest(max(low, _CUSHION * high * (5 / degree) ** 2), high, powers)
        row *= 2 / (row @ (low**powers + high**powers))
        low = min(row @ low**powers, 1.0)
        high = 2 - low
        # Rounding can push a value past `high`, where the next polynomial explodes.
        table.append(tuple((row / _SAFETY**powers if k < passes - 1 else row).tolist()))
    return tuple(table)


def _segments(table: Sequence[Polynomial], gram_form: bool) -> list[list[Polynomial]]:
    """The passes, in runs that each start from a fresh Gram matrix."""
    segments, growth = list[list[Polynomial]](), math.inf
    for row in table:
        growth *= abs(row[0])
        if not (gram_form and growth <= _GROWTH_PER_GRAM):
            segments.append([])
            growth = abs(row[0])
        segments[-1].append(row)
    return segments


def _normaliser(gram: Array, squared: Array, tight: bool) -> Array:
    """A factor that puts the eigenvalues of `gram` in [0, 1]."""
    unit = divide(1, jnp.trace(gram, axis1=-2, axis2=-1).real[..., None, None])
    if not tight:
        return unit
    return divide(unit, sqrt(sqrt(square(squared * unit**2).sum((-2, -1), keepdims=True))))


def polar(x: Array, table: Sequence[Polynomial], tight: bool) -> Array:
    """Maps the singular values of each matrix in `x` through `table`, of degree 5 or 9.

    They are first divided by the Frobenius norm or, if `tight`, by the Schatten 8-norm, which the
    first pass gives for free and which lies much nearer to the largest.
    """
    tall = x.shape[-2] > x.shape[-1]
    short, long = sorted(x.shape[-2:])
    eye = jnp.eye(short, dtype=x.dtype).reshape((1,) * (x.ndim - 2) + (short, short))
    x = divide(x, peak(x))
    # Staying on the small Gram matrix costs three products a pass, and saves 2 long/short.
    for n, segment in enumerate(_segments(table, gram_form=long > 1.5 * short)):
        gram, total = matmul(adjoint(x), x) if tall else matmul(x, adjoint(x)), None
        for k, row in enumerate(segment):
            squared = matmul(gram, gram)
            # The first pass folds the normalisation into its coefficients, saving passes over x.
            unit: Any = _normaliser(gram, squared, tight) if n == k == 0 else 1.0
            root = sqrt(unit) if n == k == 0 else 1.0
            factor = (root * row[0]) * eye + (root * unit * row[1]) * gram
            if len(row) == 3:
                factor += (root * unit**2 * row[2]) * squared
            else:
                upper = row[2] * eye + (unit * row[3]) * gram + (unit**2 * row[4]) * squared
                factor += (root * unit**2) * matmul(squared, upper)
            total = factor if total is None else matmul(total, factor)
            if k < len(segment) - 1:
                gram = matmul(factor, matmul(gram, factor))
        assert total is not None
        x = matmul(x, total) if tall else matmul(adjoint(total), x)
    return x
