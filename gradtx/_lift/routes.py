"""All leaves on their routes through the rules, in one compiled call."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax import Array

from gradtx._compute.batching import map_shared
from gradtx._compute.ordering import MATRIX_LANES, Lanes, are_bulky, is_tiny_tree, on_one_cpu
from gradtx._compute.sharding import idle_axes, partitioned, spec_of
from gradtx._inputs.checks import InputError
from gradtx._inputs.leaves import TreeDef, paths_of
from gradtx._lift.kernel import Context, Kernel, MissingParamsError, Outcome, Signal, run_kernels
from gradtx._precision.rounding import cast


class Route(NamedTuple):
    """Leaves that take the same rules."""

    rules: tuple[int, ...]
    members: tuple[int, ...]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def run_rules(
    kernels: tuple[Kernel, ...],
    routes: tuple[Route, ...],
    treedef: TreeDef,
    last: bool,
    contexts: list[Context],
    signals: list[Signal | None],
    params: list[Array | None] | None,
    columns: list[dict[str, list[Any]]],
) -> tuple[list[Signal | None], list[dict[str, list[Any]]]]:
    """The signals and the state of all leaves after their routes. Each list is by leaf.

    After the `last` rules of an update, only the directions remain.
    """
    contexts = [c._replace(numbers=jax.tree.map(_strong, c.numbers)) for c in contexts]

    def update_leaf(
        rules: tuple[int, ...], signal: Signal, param: Array | None, stored: Any
    ) -> Outcome:
        def run(shared: Any, signal: Signal, param: Array | None, stored: Any) -> Any:
            new, states, heavy = run_kernels(
                chosen, shared, signal, param, stored, idle=idle_axes(like)
            )
            return (new[:1] if last else new[:3], heavy), states

        like = signal.direction if param is None else param
        chosen, shared = [kernels[k] for k in rules], [contexts[k] for k in rules]
        run = partitioned(run, like, lambda: (spec_of(like), jax.tree.map(spec_of, stored)))
        (arrays, heavy), states = run(shared, signal, param, stored)
        return Outcome(Signal(*arrays)._replace(live=None if last else signal.live), states, heavy)

    tiny = is_tiny_tree([signal.direction for signal in signals if signal])
    single_file, matrices = Lanes(1), Lanes(MATRIX_LANES)
    for rules, members in routes:
        update = functools.partial(update_leaf, rules)
        calls: list[Any] = [
            (
                signals[i],
                params and params[i],
                [{n: c[i] for n, c in columns[k].items()} for k in rules],
            )
            for i in members
        ]
        directions = [call[0].direction for call in calls]
        stateful, heavy = any(kernels[k].slots for k in rules), any(kernels[k].heavy for k in rules)
        try:
            if tiny and stateful and on_one_cpu(calls):
                results = _map_in_lanes(update, calls, single_file, lambda x: x.states)
            elif heavy and are_bulky(directions) and on_one_cpu(calls):
                results = _map_in_lanes(update, calls, matrices, lambda x: x.heavy_result)
            else:
                results = map_shared(update, calls, (x.shape for x in directions))
        except MissingParamsError:
            raise
        except Exception:
            for i, call in zip(members, calls, strict=True):
                with _naming(paths_of(treedef)[i]):
                    jax.eval_shape(update, *call)
            raise
        for i, (signals[i], states, _) in zip(members, results, strict=True):
            for k, state in zip(rules, states, strict=True):
                for name, value in state.items():
                    columns[k][name][i] = value
    return signals, columns


def _map_in_lanes(
    update: Callable[..., Outcome],
    calls: list[Any],
    lanes: Lanes,
    awaited: Callable[[Outcome], Any],
) -> list[Outcome]:
    """`update(*call)` for each call, which holds its lane until its `awaited` part is computed."""
    shared, outcomes = jax.jit(update), []
    for signal, *rest in calls:
        outcomes.append(shared(signal._replace(direction=lanes.enter(signal.direction)), *rest))
        lanes.leave(awaited(outcomes[-1]))
    return outcomes


def _strong(x: Array) -> Array:
    return cast(x, x.dtype)


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace("a leaf", repr(path), 1)) from None
    except Exception as error:
        error.add_note(f"gradtx was updating the leaf {path!r}.")
        raise error from None
