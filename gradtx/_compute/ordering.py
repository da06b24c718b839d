"""Making leaves wait for each other, where XLA on a CPU does badly to start on all at once.

It wakes another thread whenever more than eight kernels are ready, which takes longer than the
whole step of a tiny tree. And it keeps the temporaries of every matrix rule alive together.
"""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx._compute.sharding import on_cpu, on_one_device
from gradtx._compute.vmapping import is_batched

_TINY_LEAVES = range(3, 33)
_TINY_ENTRIES = 1 << 15
_BULKY_ENTRIES = 1 << 16
MATRIX_LANES = 4
"""The matrices to work on at once. Fewer leave cores idle; more only take memory."""


def is_tiny_tree(arrays: Sequence[Array]) -> bool:
    """Whether these leaves are many enough to wake a thread, and too small to repay that."""
    return len(arrays) in _TINY_LEAVES and sum(x.size for x in arrays) <= _TINY_ENTRIES


def are_bulky(arrays: Sequence[Array]) -> bool:
    """Whether these matrices are large enough, on average, to keep the cores busy by themselves."""
    return sum(x.size for x in arrays) >= _BULKY_ENTRIES * len(arrays)


def on_one_cpu(tree: Any) -> bool:
    return on_cpu() and all(map(on_one_device, jax.tree.leaves(tree)))


class Lanes:
    """Lets each call start only when the one `lanes` before it has finished."""

    def __init__(self, lanes: int) -> None:
        self._turns = collections.deque[Array | None]([None] * lanes)

    def enter(self, x: Array) -> Array:
        """`x`, once a lane is free."""
        turn = self._turns.popleft()
        return x if turn is None else jnp.where(turn, x, 0)

    def leave(self, results: Any) -> None:
        """Frees the lane as soon as `results` are computed."""
        self._turns.append(_true_after(results))


@jax.jit
def _true_after(results: Any) -> Array:
    """Always true, in a way that XLA does not see. A barrier would be gone before scheduling."""
    corners = [x[(0,) * x.ndim] for x in jax.tree.leaves(results) if x.size]
    turn = jnp.asarray(True)
    for x in corners:
        turn &= (x == 0) | (x != 0)
    return turn | is_batched(turn)  # A batch of tiny trees is not tiny.
