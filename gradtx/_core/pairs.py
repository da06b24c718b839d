"""Finding the stages behind an `(init, update)` pair."""

import dataclasses
from typing import Any

import jax
import optax

from gradtx._core.stage import Stage, walk
from gradtx._inputs.checks import InputError, is_traced

_SET_TO_ZERO = optax.set_to_zero().update.__code__


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    """A flat sequence of stages. Two are equal when their settings are."""

    stages: tuple[Stage, ...]
    name: str
    is_series: bool = False
    """Whether the input is data, in which integers count as numbers."""

    def __hash__(self) -> int:
        return hash(tuple(stage.name for stage in self.stages))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Chain):
            return NotImplemented
        if self is other or self._is_traced() or other._is_traced():
            return self is other
        return (self.stages, self.is_series) == (other.stages, other.is_series)

    def _is_traced(self) -> bool:
        values = [(s.traced_settings, s.definition, s.random_seed) for s in walk(self.stages)]
        return any(map(is_traced, jax.tree.leaves(values)))


@dataclasses.dataclass(frozen=True)
class ChainFunction:
    """`init` or `update`. Bound methods would compare by identity, and so compile once each."""

    chain: Chain


def chain_of(tx: Any) -> Chain | None:
    """The chain behind both functions of `tx`, if there is one."""
    init, update = getattr(tx, "init", None), getattr(tx, "update", None)
    if isinstance(init, ChainFunction) and isinstance(update, ChainFunction):
        return init.chain if init.chain == update.chain else None
    return None


def stages_of(tx: Any) -> tuple[Stage, ...]:
    """The stages of any transformation. A pair that gradtx did not make is one, undeclared."""
    if isinstance(tx, Stage):
        return (tx,)
    if isinstance(tx, tuple) and len(tx) == 2 and all(map(callable, tx)):
        tx = tx if hasattr(tx, "init") else optax.GradientTransformation(*tx)
    if chain := chain_of(tx):
        return chain.stages
    if callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None)):
        is_zero = getattr(tx.update, "__code__", None) is _SET_TO_ZERO  # How Optax users freeze.
        return (Stage("foreign", "foreign", "zero" if is_zero else None, pair=tx),)
    if name := getattr(tx, "__name__", None):
        raise InputError(f"got the function {name}, not a transformation. Call it: {name}(...).")
    remedy = " Unpack it with *." if isinstance(tx, list | tuple) else ""
    raise InputError(f"expected an (init, update) pair, but got {tx!r}.{remedy}")
