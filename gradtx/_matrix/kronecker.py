"""SOAP and Shampoo, which both keep the averages of GGᵀ and GᵀG.

A long axis is cut into equal blocks with a factor each, which bounds memory and the cost of a
decomposition. Factors have the shape (*stack, blocks, side, side).
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from gradtx._compute.arithmetic import divide, sqrt, square
from gradtx._compute.sharding import keep_whole, zeros_like
from gradtx._core.decay import Decay
from gradtx._core.leaf import Leaf
from gradtx._core.lift import lift
from gradtx._core.state import Moment, Slot, SlotFunction, State
from gradtx._core.transformation import Transformation, transformation
from gradtx._inputs.checks import Count, Flag, Fraction, Interval, NonNegative, Storage
from gradtx._routing.axes import MatrixAxes, adjoint, matmul, matrix_shape, peak, with_norm_of
from gradtx._routing.routing import Routing

Pair = tuple[Array, Array]

_LARGEST = 2.0**40
_NOISE = 100
"""Rotated entries within this many rounding errors of the largest are damped."""
_DAMPING = 1e-6
"""Added to eigenvalues, as a share of the largest. Below it, float32 cannot tell them from 0."""


def _first_factor(
    param: Array, axes: MatrixAxes, which: int, block_size: int, diagonal: int
) -> Array:
    length = matrix_shape(param.shape, axes)[which - 2]
    side = next(n for n in range(min(length, block_size), 0, -1) if length % n == 0)
    zeros = zeros_like(param, param.dtype).sum((*axes.inputs, *axes.outputs))[..., None, None, None]
    eye = diagonal * jnp.eye(side, dtype=param.dtype)
    return zeros + lax.broadcast(eye, (1,) * (zeros.ndim - 3) + (length // side,))


def _factors(derived: str, block_size: int) -> dict[str, Slot]:
    """Declares both statistics, and both of the matrices that are derived from them."""
    return {
        f"{side}{suffix}": SlotFunction(_first_factor, (which, block_size, diagonal))
        for which, side in enumerate(("left", "right"))
        for suffix, diagonal in (("", 0), (f"_{derived}", 1))
    }


def _row_blocks(x: Array, factor: Array) -> Array:
    return x.reshape(*factor.shape[:-1], x.shape[-1])


def _observe(state: State, gradient: Array, decay: Decay) -> None:
    for name, x in (("left", gradient), ("right", adjoint(gradient))):
        old = getattr(state, name)
        blocks = _row_blocks(lax.stop_gradient(x), old)
        setattr(state, name, decay.average(old, keep_whole(matmul(blocks, adjoint(blocks)), 3)))


def _sandwich(left: Array, x: Array, right: Array) -> Array:
    """left · x · rightᴴ for block-diagonal `left` and `right`."""
    y = adjoint(matmul(left, _row_blocks(x, left)).reshape(x.shape))
    return adjoint(matmul(right, _row_blocks(y, right)).reshape(y.shape))


def _decompose(x: Array) -> Pair:
    values, vectors = jnp.linalg.eigh(x)
    return values, vectors


def _eigh(statistic: Array) -> Pair:
    """The eigenvalues, rising and up to a common factor, and the eigenvectors as rows."""
    statistic = lax.stop_gradient(statistic)
    one = sequential_vmap(_decompose)
    values, vectors = lax.platform_dependent(
        divide(statistic, peak(statistic).max(-3, keepdims=True)),
        # jaxlib's batched eigh waits on the thread pool from inside it, so several can deadlock.
        cpu=jnp.vectorize(one, signature="(n,n)->(n),(n,n)"),
        default=_decompose,
    )
    return values, adjoint(vectors)


def _is_due(count: Array, every: Array) -> Array:
    """Whether to decompose: every so many steps, and more often while the statistics are young."""
    every = jnp.maximum(every, 1).astype(jnp.int32)
    return (count % every == 0) | ((count < every) & (count & (count - 1) == 0))


def _limit_size(leaf: Leaf, state: State) -> Array:
    x = leaf.as_matrices(leaf.direction)
    return leaf.from_matrices(x * (_LARGEST / jnp.maximum(peak(x), _LARGEST)))


def limit_size(routing: Routing) -> Transformation:
    """Scales down a gradient whose statistics would overflow, and leaves any other as it is."""
    return lift(_limit_size, kind="gradient", matrices=routing)


def _soap(
    leaf: Leaf,
    state: State,
    b1: Decay,
    b2: Decay,
    eps: Array,
    every: Array,
    nesterov: bool,
) -> Array:
    g, bases = leaf.as_matrices(leaf.direction), (state.left_basis, state.right_basis)
    rotated = _sandwich(bases[0], g, bases[1])
    mu = b1.average(leaf.as_matrices(state.mu), rotated)
    nu = b2.average(leaf.as_matrices(state.nu), square(rotated))
    # The rotation leaves rounding errors where the gradient is 0. They must not become steps.
    root = sqrt(b2.correct(nu))
    floor = eps + _NOISE * float(jnp.finfo(root.dtype).eps) * peak(root)
    step = divide(b1.look_ahead(mu, rotated) if nesterov else b1.correct(mu), root + floor)
    direction = _sandwich(adjoint(bases[0]), step, adjoint(bases[1]))
    _observe(state, g, b2)

    def refresh(bases: Pair, mu: Array, nu: Array) -> tuple[Pair, Array, Array]:
        new = _eigh(state.left)[1], _eigh(state.right)[1]
        left, right = (matmul(a, adjoint(b)) for a, b in zip(new, bases, strict=True))
        mu = _sandwich(left, mu, right)
        # Sorted eigenvectors drift slowly, so nu stays, but never below what mu shows it to be.
        nu = jnp.maximum(jnp.where(leaf.count == 0, 0, nu), b2.weight * square(b1.correct(mu)))
        return new, mu, nu

    bases, mu, nu = lax.cond(_is_due(leaf.count, every), refresh, lambda *same: same, bases, mu, nu)
    state.left_basis, state.right_basis = (keep_whole(basis, 3) for basis in bases)
    state.mu, state.nu = leaf.from_matrices(mu), leaf.from_matrices(nu)
    return leaf.from_matrices(direction)


@transformation
def scale_by_soap(
    b1: Fraction = 0.9,
    b2: Fraction = 0.95,
    eps: NonNegative = 1e-8,
    *,
    nesterov: Flag = True,
    refresh_every: Interval = 10,
    block_size: Count = 512,
    routing: Routing = None,
    storage: Storage = "float32",
) -> list[Transformation]:
    """Runs Adam on each hidden matrix in the eigenvectors of its averaged GGᵀ and GᵀG.

    The first step, which has no eigenvectors yet, is Adam's.

    Args:
        b1: The decay of the momentum.
        b2: The decay of the second moment and of both statistics.
        eps: Adam's ε.
        nesterov: Whether the momentum looks one step ahead.
        refresh_every: The number of steps between decompositions. Until then they come at steps
            0, 1, 2, 4 and so on.
        block_size: The longest side of a factor. A longer axis is cut into equal blocks.
        routing: As in `route_matrices`.
        storage: The format of the two moments. The factors stay float32.
    """
    rule = lift(
        _soap,
        kind="gradient",
        state={"mu": Moment(), "nu": Moment(squares=True)} | _factors("basis", block_size),
        storage=storage,
        matrices=routing,
        b1=Decay(b1, bias_correction=True),
        b2=Decay(b2, bias_correction=True),
        eps=eps,
        every=refresh_every,
        nesterov=nesterov,
    )
    return [limit_size(routing), rule]


def _inverse_fourth_root(statistic: Array) -> Array:
    """Up to a factor, which grafting removes."""
    values, vectors = _eigh(statistic)
    top = values.max((-2, -1), keepdims=True)
    damped = jnp.maximum(divide(values, top), 0) + _DAMPING
    return matmul(adjoint(vectors), vectors * damped[..., None] ** -0.25)


def _shampoo(leaf: Leaf, state: State, decay: Decay, every: Array) -> Array:
    _observe(state, leaf.as_matrices(leaf.gradient), decay)
    roots = lax.cond(
        _is_due(leaf.count, every),
        lambda *_: (_inverse_fourth_root(state.left), _inverse_fourth_root(state.right)),
        lambda *same: same,
        state.left_root,
        state.right_root,
    )
    state.left_root, state.right_root = (keep_whole(root, 3) for root in roots)
    whitened = _sandwich(state.left_root, leaf.as_matrices(leaf.momentum), state.right_root)
    return leaf.from_matrices(with_norm_of(leaf.as_matrices(leaf.direction), whitened))


@transformation
def scale_by_shampoo(
    decay: Fraction = 0.95,
    *,
    refresh_every: Interval = 10,
    block_size: Count = 512,
    routing: Routing = None,
) -> Transformation:
    """Replaces each hidden matrix's direction with L^(-1/4) M R^(-1/4), keeping its norm.

    M is the momentum, and L and R average GGᵀ and GᵀG with `decay`. The stages before it choose
    the method that it is grafted onto: after momentum and `scale_by_rms`, that is Adam.
    `scale_by_soap` describes the other arguments.
    """
    settings: dict[str, Any] = {"decay": Decay(decay), "every": refresh_every}
    state = _factors("root", block_size)
    return lift(_shampoo, kind="gradient", state=state, matrices=routing, **settings)
