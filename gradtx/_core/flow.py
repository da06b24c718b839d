"""One update on its way down a chain."""

import contextlib
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from gradtx._compute.norms import tree_norm
from gradtx._compute.sharding import AxisName
from gradtx._core.plan import Plan
from gradtx._core.stage import ChainState, Stage, key_of, tick
from gradtx._inputs.checks import InputError
from gradtx._lift.kernel import Context, Kernel, Leaf, Signal, both_gates
from gradtx._lift.routes import Route, run_rules
from gradtx._lift.slots import State

Columns: TypeAlias = dict[str, list[Any]]


_as_dtype = jax.jit(jnp.asarray, static_argnums=1, inline=True)
"""Without an outer `jit`, this is several times quicker than the bare function."""


class _Job(NamedTuple):
    kernel: Kernel
    context: Context
    members: frozenset[int]
    columns: Columns


def _multiply(leaf: Leaf, state: State, factor: Array) -> Array:
    return leaf.direction * factor


def _zero_unless(leaf: Leaf, state: State, condition: Array) -> Array:
    return jnp.where(condition, leaf.direction, 0)


class Flow:
    """The signal of every leaf, and the rules that are waiting to act on it.

    Rules wait until some stage needs to see all leaves, so that each leaf takes them in one go.
    """

    def __init__(
        self,
        plan: Plan,
        signals: dict[int, Signal],
        has_params: bool,
        extra: dict[str, Any],
        exact: Any,
    ) -> None:
        self.plan = plan
        self.signals = signals
        self.has_params = has_params
        self.extra = extra
        self.exact = exact
        self.count: Any = None
        """The count of the innermost chain that is running."""
        self.gate: Any = None
        """If set, state changes only where this is true."""
        self._jobs: list[_Job] = []
        self._open: list[tuple[Columns, dict[str, Any]]] = []
        self._norms: dict[Any, Array] = {}

    def run(self, stages: Sequence[Stage], state: Any) -> ChainState:
        """Runs a chain. The state that comes back is complete after the next `flush`."""
        if not isinstance(state, ChainState):
            raise InputError(
                f"the state must be the ChainState that init returned, but is a "
                f"{type(state).__name__}. Call update(grads, state, params), and restore "
                "checkpoints into the result of init."
            )
        keys = [key_of(position, stage) for position, stage in enumerate(stages)]
        wanted = {key for key, stage in zip(keys, stages, strict=True) if stage.has_state()}
        if wanted != state.stages.keys():
            raise InputError(
                f"the state belongs to another optimizer: it holds {sorted(state.stages)}, but "
                f"this one keeps {sorted(wanted)}. Use the optimizer that made it, or call init."
            )
        outer, self.count = self.count, jnp.asarray(state.count)
        new = {
            key: stage.update(self, state.stages.get(key))
            for key, stage in zip(keys, stages, strict=True)
        }
        count, self.count = tick(self.count, self.gate), outer
        return ChainState(count, {key: new[key] for key in state.stages}, state.exact)

    @contextlib.contextmanager
    def gated(self, gate: Array) -> Iterator[None]:
        """Inside, stages keep their old state unless `gate` is true."""
        outer, self.gate = self.gate, both_gates(self.gate, gate)
        yield
        self.gate = outer

    def commit(self, new: Any, old: Any) -> Any:
        """`new` in the structure and dtypes of `old`, or `old` while the gate is shut."""

        def choose(old: Any, new: Any) -> Any:
            new = new if getattr(new, "dtype", None) == old.dtype else _as_dtype(new, old.dtype)
            return new if self.gate is None else jnp.where(self.gate, new, old)

        return jax.tree.map(choose, old, new)

    def commit_entries(self, new: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
        """`commit` for some of the entries of `state`."""
        return self.commit(new, {name: state[name] for name in new})

    def select(self, stage: Stage) -> list[int]:
        """The leaves that `stage` acts on in this update."""
        return [i for i in self.plan.select(stage.selections) if i in self.signals]

    def has_waiting_rules(self) -> bool:
        return bool(self._jobs)

    def directions(self, members: Sequence[int]) -> list[Array]:
        self.flush()
        return [self.signals[i].direction for i in members]

    def set_signals(self, signals: dict[int, Signal]) -> None:
        self._norms.clear()
        self.signals.update(signals)

    def replace(self, directions: dict[int, Array]) -> None:
        self.set_signals({i: self.signals[i]._replace(direction=x) for i, x in directions.items()})

    def multiply(self, members: Sequence[int], factor: Any) -> None:
        self.queue(Kernel(_multiply, elementwise=True), {"factor": factor}, members)

    def zero_unless(self, members: Sequence[int], condition: Array) -> None:
        self.queue(Kernel(_zero_unless, elementwise=True), {"condition": condition}, members)

    def norm(self, members: Sequence[int], axis_name: AxisName) -> Array:
        """The joint norm of the directions. Waiting multiplications are applied to the result."""
        if not all(j.kernel.function is _multiply and j.members >= {*members} for j in self._jobs):
            self.flush()
        key = tuple(members), axis_name
        if key not in self._norms:
            self._norms[key] = tree_norm([self.signals[i].direction for i in members], axis_name)
        return math.prod(
            (abs(j.context.numbers["factor"]) for j in self._jobs), start=self._norms[key]
        )

    def open(self, state: Any, names: Iterable[str], target: dict[str, Any]) -> Columns:
        """The per-leaf entries of these slots of `state`. The next flush puts them in `target`."""
        columns = {name: self.plan.leaves.split(state[name], "the state") for name in names}
        self._open.append((columns, target))
        return columns

    def queue(
        self,
        kernel: Kernel,
        numbers: dict[str, Any],
        members: Sequence[int],
        columns: Columns | None = None,
    ) -> None:
        """Lines up a rule, which will update `columns`."""
        context = Context(numbers, self.count, self.gate)
        self._jobs.append(_Job(kernel, context, frozenset(members), columns or {}))

    def flush(self, last: bool = False) -> None:
        """Runs the waiting rules."""
        if self._jobs:
            self._run_jobs(self._jobs, last)
        for columns, target in self._open:
            target.update({k: self.plan.leaves.treedef.unflatten(v) for k, v in columns.items()})
        self._jobs, self._open = [], []

    def _run_jobs(self, jobs: list[_Job], last: bool) -> None:
        groups: dict[tuple[int, ...], set[int]] = {(): set(self.signals)}
        for k, job in enumerate(jobs):
            halves = [((*rules, k), xs & job.members) for rules, xs in groups.items()]
            halves += [(rules, xs - job.members) for rules, xs in groups.items()]
            groups = {rules: xs for rules, xs in halves if xs}
        routes = tuple(Route(rules, tuple(sorted(xs))) for rules, xs in groups.items() if rules)
        leaves, idle = self.plan.leaves, groups.get((), set())

        def busy(entries: Sequence[Any], members: Container[int]) -> list[Any]:
            """What the rules do not touch stays out of the compiled call, which would copy it."""
            return [x if i in members else None for i, x in enumerate(entries)]

        active = self.signals.keys() - idle
        signals, columns = run_rules(
            tuple(job.kernel for job in jobs),
            routes,
            leaves.treedef,
            last,
            [job.context for job in jobs],
            [self.signals[i] if i in active else None for i in range(len(leaves))],
            busy(leaves.arrays, active) if self.has_params else None,
            [{name: busy(c, job.members) for name, c in job.columns.items()} for job in jobs],
        )
        self.set_signals({i: signals[i] for i in active})
        for job, new in zip(jobs, columns, strict=True):
            for name, column in job.columns.items():
                for i in job.members:
                    column[i] = new[name][i]
