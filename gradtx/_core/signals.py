"""What a stage over the tree sees, and what it hands on."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx._compute.batching import map_shared
from gradtx._compute.norms import tree_norm
from gradtx._compute.sharding import AxisName
from gradtx._core.decay import split_settings
from gradtx._core.leaf import MissingParamsError, Signal, both
from gradtx._core.place import Call, Place
from gradtx._core.run import run_rules
from gradtx._core.state import Moment
from gradtx._inputs.checks import InputError
from gradtx._inputs.leaves import Tree
from gradtx._precision.rounding import cast, compute_dtype, widen


def changed(
    signals: dict[int, Signal], members: Iterable[int], field: str, change: Callable[[Any], Any]
) -> dict[int, Signal]:
    """`signals` with one scalar field changed. Leaves that share a value share the new one."""
    old = {i: getattr(signals[i], field) for i in members if i in signals}
    new = {key: change(value) for key, value in {id(x): x for x in old.values()}.items()}
    return signals | {i: signals[i]._replace(**{field: new[id(x)]}) for i, x in old.items()}


def scaled(signals: dict[int, Signal], members: Iterable[int], factor: Any) -> dict[int, Signal]:
    factor = cast(factor, jnp.result_type(float))
    return changed(signals, members, "factor", lambda old: factor if old is None else old * factor)


def shut(signals: dict[int, Signal], members: Iterable[int], gate: Array) -> dict[int, Signal]:
    return changed(signals, members, "live", lambda old: both(old, gate))


@jax.jit(static_argnums=1, inline=True)
def _settle_all(signals: list[Signal], dtype: Any) -> list[Array]:
    shapes = (signal.direction.shape for signal in signals)
    return map_shared(lambda signal: signal.settled(dtype), [(x,) for x in signals], shapes)


def settle(signals: dict[int, Signal], dtypes: dict[int, Any]) -> dict[int, Array]:
    """The directions of some leaves in these `dtypes`, with what is pending applied."""
    directions, pending = {}, collections.defaultdict[Any, dict[int, Signal]](dict)
    for i, dtype in dtypes.items():
        directions[i], _, _, factor, live = signals[i]
        if factor is not None or live is not None or directions[i].dtype != dtype:
            pending[dtype][i] = Signal(directions[i], factor=factor, live=live)
    for dtype, chosen in pending.items():
        directions.update(zip(chosen, _settle_all(list(chosen.values()), dtype), strict=True))
    return directions


@dataclasses.dataclass(frozen=True)
class Signals:
    """The directions of all leaves, as a stage over the tree sees them.

    It never changes. Methods that hand something on return a new one, for the stage to return.
    """

    _call: Call
    _place: Place
    _signals: dict[int, Signal]
    _norms: dict[Any, Any]
    """The norms that this update has taken, so that a guard and a clip share one."""
    _gate: Array | None = None
    _inner: Any = None
    _branch: tuple[Array, str] | None = None

    @property
    def count(self) -> Array:
        """The number of updates before this one."""
        return self._place.count

    @property
    def inner_count(self) -> Array:
        """The number of updates that the inner chain has made."""
        return jnp.asarray(self._place.state["inner"].count)

    @property
    def directions(self) -> Tree:
        """A tree like the params, in at least float32, with `None` for leaves that are left out."""
        return self._call.plan.leaves.tree(self._settled())

    @property
    def params(self) -> Tree:
        """The params, in the same form."""
        if not self._call.has_params:
            raise MissingParamsError(self._place.stage.name)
        leaves = self._call.plan.leaves
        return leaves.tree({i: widen(leaves.arrays[i]) for i in self._members()})

    def norm(self, axis_name: AxisName = None) -> Array:
        """The joint norm of the directions, as in `global_norm`."""
        signals = [self._signals[i] for i in self._members()]
        factor = signals[0].factor if signals else None
        if any(x.live is not None or x.factor is not factor for x in signals):
            return tree_norm(list(self._settled().values()), axis_name)
        arrays = [x.direction for x in signals]
        if (key := (axis_name, *map(id, arrays))) not in self._norms:
            self._norms[key] = tree_norm(arrays, axis_name), arrays
        norm = self._norms[key][0]
        return norm if factor is None else norm * cast(abs(factor), norm.dtype)

    def visit(self, rule: Callable[..., Any], **settings: Any) -> tuple["Signals", Any]:
        """Calls `rule(leaf, state, **settings)` on each leaf with the stage's per-leaf state.

        The rule returns scalars or `None`, and the directions stay as they are.

        Returns:
            The signals with the state that the rule stored, and its results summed over leaves,
            or `None` if no leaf has a gradient.
        """
        place, (traced, static) = self._place, split_settings(settings)
        definition = place.stage.definition._replace(function=rule, static_settings=static)
        stage = dataclasses.replace(
            place.stage, definition=definition, traced_settings=traced, scalars={}, extra_args=()
        )
        visitor = dataclasses.replace(place, stage=stage, later_scale=None)
        results, (slots,) = run_rules(self._call, [visitor], self._signals, "sums")
        visited = dataclasses.replace(
            self, _place=dataclasses.replace(place, state=place.state | slots)
        )
        return visited, _total(list(results.values())) if results else None

    def with_directions(self, directions: Tree) -> "Signals":
        """Hands on other directions, given as a tree like `directions`."""
        new = self._call.plan.leaves.match(directions, "direction")
        self._require(all(new[i] is not None for i in self._members()), "leaves out a direction")
        self._require(not self._branch, "changes the directions after `branched`")
        given = {
            i: self._signals[i]._replace(direction=new[i], factor=None) for i in self._members()
        }
        return dataclasses.replace(self, _signals=self._signals | given)

    def scaled(self, factor: Any) -> "Signals":
        """Hands on the directions times a scalar, which takes no pass over them."""
        self._require(not jnp.ndim(factor), "needs a scalar for `scaled`")
        self._require(not self._branch, "changes the directions after `branched`")
        return dataclasses.replace(self, _signals=scaled(self._signals, self._members(), factor))

    def gated(self, condition: Any) -> "Signals":
        """Hands on a gate. Where `condition` is false, the inner chain and all later stages keep
        their state, and the update is 0."""
        self._require(not jnp.ndim(condition), "needs a scalar for `gated`")
        return dataclasses.replace(self, _gate=both(self._gate, jnp.asarray(condition, bool)))

    def with_inner(self, tx: Any) -> "Signals":
        """Runs `tx` next, in place of the inner chain. It may differ in its numbers alone."""
        self._require(self._place.stage.inner is not None, "has no inner chain to replace")
        return dataclasses.replace(self, _inner=tx)

    def branched(self, condition: Any, moment: str) -> "Signals":
        """Runs the inner chain on one of the stage's moments, only if `condition` holds.

        The result overwrites the moment and is handed on. Otherwise zeros are, and unlike with a
        gate, the inner chain costs no time.
        """
        stage = self._place.stage
        is_moment = isinstance(dict(stage.definition.slots).get(moment), Moment)
        self._require(stage.inner is not None and is_moment, "needs `inner` and a Moment to branch")
        return dataclasses.replace(self, _branch=(jnp.asarray(condition, bool), moment))

    def _require(self, holds: bool, complaint: str) -> None:
        if not holds:
            raise InputError(f"{self._place.stage.name} {complaint}.")

    def _members(self) -> list[int]:
        return sorted(self._place.members & self._signals.keys())

    def _settled(self) -> dict[int, Array]:
        arrays = self._call.plan.leaves.arrays
        return settle(self._signals, {i: compute_dtype(arrays[i].dtype) for i in self._members()})


@jax.jit(inline=True)
def _total(results: list[Any]) -> Any:
    def add(*values: Array) -> Array:
        return functools.reduce(jax.lax.add, (cast(x, jnp.result_type(float)) for x in values))

    return jax.tree.map(add, *results)
