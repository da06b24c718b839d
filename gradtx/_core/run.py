"""All leaves through a run of rules, in one compiled call."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import _cpu
from gradtx._compute.batching import map_shared
from gradtx._compute.sharding import idle_axes, partitioned, spec_of
from gradtx._core.decay import Decay, advance_decays, split_settings
from gradtx._core.leaf import LeafInput, MissingParamsError, Rule, Shared, Signal, apply_rules
from gradtx._core.place import Call, Place
from gradtx._core.stage import Definition
from gradtx._core.state import gated, salt_of, scalar_state
from gradtx._inputs.checks import InputError
from gradtx._inputs.leaves import Leaves, TreeDef, check_fit, paths_of, unbox
from gradtx._precision.rounding import cast
from gradtx._routing.axes import MatrixAxes


class _Scalars(NamedTuple):
    """What the compiled call needs of one place, apart from its leaves."""

    settings: dict[str, Any]
    state: dict[str, Any]
    step: Array
    gate: Array | None
    later_scale: Any
    seed: Any


class _Job(NamedTuple):
    """One rule, read for this update. `columns` and `extra` have an entry for each leaf."""

    definition: Definition
    scalars: _Scalars
    columns: dict[str, list[Any]]
    extra: dict[str, list[Any]]


class _Use(NamedTuple):
    """How a leaf takes the rule at `position` in the run."""

    position: int
    axes: MatrixAxes | None
    bounds_gradient: bool


def run_rules(
    call: Call, places: Sequence[Place], signals: dict[int, Signal], goal: str
) -> tuple[dict[int, Any], list[dict[str, Any]]]:
    """The result for each leaf that the rules at `places` act on, and the new state of each.

    The `goal` is "signals"; their "directions" alone; "updates", which have the params' dtypes;
    or the "sums" that one reducing rule returns.
    """
    plan, leaves, jobs = call.plan, call.plan.leaves, [_job(call, place) for place in places]
    uses = collections.defaultdict(list)
    for k, (place, job) in enumerate(zip(places, jobs, strict=True)):
        members = place.members & signals.keys()
        members |= _holders(leaves, place, job.columns) if job.definition.every_step else set()
        takes_gradient = bool(job.definition.momentum or job.definition.squares)
        for i, axes in plan.axes(place.stage, members).items():
            uses[i].append(_Use(k, axes, takes_gradient and i in plan.squared))

    groups, items = collections.defaultdict(list), {}
    is_random = any(job.scalars.seed for job in jobs)
    for i in sorted(uses):
        own = [jobs[use.position] for use in uses[i]]
        groups[tuple(uses[i])].append(i)
        items[i] = LeafInput(
            signals.get(i) or Signal(leaves.arrays[i], live=False),
            leaves.arrays[i] if call.has_params else None,
            call.exact[i],
            [{name: column[i] for name, column in job.columns.items()} for job in own],
            [{name: column[i] for name, column in job.extra.items()} for job in own],
            np.uint32(salt_of(leaves.paths[i])) if is_random else None,
        )
    results, states = _run(
        tuple(job.definition for job in jobs),
        tuple((taken, tuple(members)) for taken, members in groups.items()),
        leaves.treedef,
        goal,
        [job.scalars for job in jobs],
        items,
    )

    for i, (_, written) in results.items():
        for use, entries in zip(uses[i], written, strict=True):
            for name, entry in entries.items():
                jobs[use.position].columns[name][i] = entry
    for state, job in zip(states, jobs, strict=True):
        state |= {name: leaves.treedef.unflatten(column) for name, column in job.columns.items()}
    return {i: result for i, (result, _) in results.items() if i in signals}, states


def _job(call: Call, place: Place) -> _Job:
    leaves, definition, settings = call.plan.leaves, place.stage.definition, place.settings()
    by_leaf, static = {}, definition.static_settings
    for name, value in place.extra(call).items():
        if leaves.fits(value):
            by_leaf[name] = [unbox(x) for x in leaves.split(value, name)]
        elif isinstance(value, str) or callable(value):
            static += ((name, value),)
        else:
            settings[name] = value
    seed = place.stage.random_seed
    seed = None if seed is None else (seed, np.uint32(salt_of(*place.address)))
    return _Job(
        definition._replace(static_settings=static),
        _Scalars(settings, place.scalars(), place.count, place.gate, place.later_scale, seed),
        {name: leaves.split(place.state[name], "the state") for name, _ in definition.slots},
        by_leaf,
    )


def _holders(leaves: Leaves, place: Place, columns: dict[str, list[Any]]) -> set[int]:
    """The leaves that have state in `columns`, even if they are frozen or have no gradient."""
    holders = {i for column in columns.values() for i, x in enumerate(column) if x is not None}
    for i in holders.difference(leaves.floats):
        if jax.tree.leaves([column[i] for column in columns.values()]):
            raise InputError(
                f"{place.stage.name} keeps state for {leaves.paths[i]!r}, which has neither a "
                "gradient nor a parameter. Pass update all of the params that init was given."
            )
    return holders.intersection(leaves.floats)


def _prepare(definition: Definition, scalars: _Scalars) -> tuple[Definition, Shared, Any]:
    """Does a rule's work on scalars. Returns what its leaves need, and its new scalars."""
    settings = jax.tree.map(lambda x: cast(x, jnp.result_type(x)), scalars.settings)
    settings, new = advance_decays(settings, scalars.state)
    if definition.prepare:
        state, static = scalar_state(new), dict(definition.static_settings)
        prepared = definition.prepare(scalars.step, state, **settings, **static)
        settings, rest = split_settings(prepared)
        settings |= {k: x.at(scalars.step) for k, x in settings.items() if isinstance(x, Decay)}
        definition, new = definition._replace(static_settings=rest), state._stored
    if scalars.later_scale is not None:
        new["last_rate"] *= cast(abs(scalars.later_scale), jnp.result_type(new["last_rate"]))
    key = None
    if scalars.seed:
        key = jax.random.fold_in(jax.random.key(scalars.seed[0]), scalars.seed[1])
        key = jax.random.fold_in(key, scalars.step)
    shared = Shared(settings, scalars.step, scalars.gate, key)
    return definition, shared, gated(scalars.gate, new, scalars.state)


@jax.jit(static_argnums=(0, 1, 2, 3), inline=True)
def _run(
    definitions: tuple[Definition, ...],
    groups: tuple[tuple[tuple[_Use, ...], tuple[int, ...]], ...],
    treedef: TreeDef,
    goal: str,
    scalars: list[_Scalars],
    items: dict[int, LeafInput],
) -> tuple[dict[int, Any], list[dict[str, Any]]]:
    prepared, results = list(map(_prepare, definitions, scalars)), dict[int, Any]()
    for uses, members in groups:
        rules = [Rule(prepared[k][0], axes, bounds, goal == "sums") for k, axes, bounds in uses]
        shared = [prepared[use.position][1] for use in uses]
        update = functools.partial(_update_leaf, rules, shared, goal)
        inputs = [items[i] for i in members]
        try:
            found = _map(update, inputs, any(rule.axes for rule in rules))
        except MissingParamsError:
            raise
        except Exception:
            for i in members:
                with _naming(paths_of(treedef)[i]):
                    jax.eval_shape(update, items[i])
            raise
        results.update(zip(members, found, strict=True))
    return results, [state for _, _, state in prepared]


def _map(update: Any, items: list[LeafInput], are_matrices: bool) -> list[Any]:
    directions = [item.signal.direction for item in items]
    if not (are_matrices and _cpu.needs_lanes(directions)):
        return map_shared(update, [(item,) for item in items], (x.shape for x in directions))
    update, results = jax.jit(update), list[Any]()
    for item in items:
        direction = _cpu.in_lane(item.signal.direction, [x.direction for x, _ in results])
        results.append(update(item._replace(signal=item.signal._replace(direction=direction))))
    return results


def _update_leaf(rules: list[Rule], shared: list[Shared], goal: str, item: LeafInput) -> Any:
    like = item.signal.direction if item.param is None else item.param
    if item.signal.direction.shape != like.shape:
        check_fit("the gradient for a leaf", like, item.signal.direction)

    def run(shared: list[Shared], item: LeafInput) -> Any:
        result, written = apply_rules(rules, shared, item, idle_axes(like))
        if goal in ("sums", "signals"):
            return result if goal == "sums" else result[:3], written
        typed = like if goal == "updates" and item.param is not None else result.direction
        return (result.settled(typed.dtype),), written

    def specs() -> Any:
        return jax.P() if goal == "sums" else spec_of(like), jax.tree.map(spec_of, item.stored)

    result, written = partitioned(run, like, specs)(shared, item)
    live = item.signal.live if goal == "signals" else None
    return result if goal == "sums" else Signal(*result)._replace(live=live), written


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace("a leaf", repr(path), 1)) from None
    except Exception as error:
        error.add_note(f"gradtx was updating the leaf {path!r}.")
        raise error from None
