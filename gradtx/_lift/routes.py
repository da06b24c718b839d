"""All leaves on their routes through the rules, in one compiled call."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax import Array

from gradtx._compute.batching import map_shared
from gradtx._compute.sharding import idle_axes, partitioned, spec_of
from gradtx._inputs.checks import InputError
from gradtx._inputs.leaves import TreeDef, paths_of
from gradtx._lift.kernel import Context, Kernel, MissingParamsError, Signal, run_kernels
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
    ) -> Any:
        def run(shared: Any, signal: Signal, param: Array | None, stored: Any) -> Any:
            new, states = run_kernels(chosen, shared, signal, param, stored, idle=idle_axes(like))
            return (new[:1] if last else new[:3]), states

        like = signal.direction if param is None else param
        chosen, shared = [kernels[k] for k in rules], [contexts[k] for k in rules]
        run = partitioned(run, like, lambda: (spec_of(like), jax.tree.map(spec_of, stored)))
        arrays, states = run(shared, signal, param, stored)
        return Signal(*arrays)._replace(live=None if last else signal.live), states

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
        try:
            results = map_shared(update, calls, (call[0].direction.shape for call in calls))
        except MissingParamsError:
            raise
        except Exception:
            for i, call in zip(members, calls, strict=True):
                with _naming(paths_of(treedef)[i]):
                    jax.eval_shape(update, *call)
            raise
        for i, (signals[i], states) in zip(members, results, strict=True):
            for k, state in zip(rules, states, strict=True):
                for name, value in state.items():
                    columns[k][name][i] = value
    return signals, columns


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
