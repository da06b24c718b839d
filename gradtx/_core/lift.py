"""The two ways to write a stage: for one array, and over the tree."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from gradtx._core.decay import Decay, setting_at, split_settings
from gradtx._core.pairs import stages_of
from gradtx._core.signals import Signals
from gradtx._core.stage import Definition, Kind, Stage
from gradtx._core.state import Moment, Slot
from gradtx._core.transformation import Transformation, assemble, check_kind
from gradtx._inputs.checks import (
    Finite,
    Fraction,
    InputError,
    Storage,
    Whole,
    blame,
    check_as,
    is_traced,
)
from gradtx._routing.routing import Router, Routing


def lift(
    rule: Callable[..., Array],
    /,
    *,
    kind: Kind | None = None,
    state: Mapping[str, Slot] | None = None,
    storage: Storage = "float32",
    scalars: Mapping[str, Any] | None = None,
    prepare: Callable[..., dict[str, Any]] | None = None,
    momentum: str | None = None,
    elementwise: bool = False,
    squares_gradient: bool = False,
    every_step: bool = False,
    matrices: bool | Routing = False,
    random_seed: int | Array | None = None,
    extra_args: Sequence[str] = (),
    stage_name: str | None = None,
    **settings: Any,
) -> Transformation:
    """Makes a transformation from a rule for one array.

    The lift checks shapes, passes over leaves that cannot be trained, computes in at least
    float32, counts steps, evaluates schedules, shards the state and names the leaf in errors.

    Args:
        rule: `rule(leaf, state, **settings)` takes a `Leaf` and a `State` and returns the new
            direction. Define it at the top of a module, so that equal settings compare equal.
        kind: What the rule is, as in `declare`.
        state: For each name, a `Moment`, or a function from the parameter to a first value or a
            random key. `eval_params` reads a `Moment` that is named `eval_weights`.
        storage: The format of each `Moment`: "float32", "bfloat16" or "int8".
        scalars: State that all leaves share: for each name a first value, or a function from the
            settings to one. `metrics` reports one that is named `metric_x` as `x`.
        prepare: `prepare(count, state, **settings)` runs once in each update, with the scalars as
            its state. It returns the settings for the rule.
        momentum: The name of the state that averages the direction, if this is a momentum stage.
        elementwise: Whether the rule is cheap enough for `Leaf.direction_again` to repeat it.
        squares_gradient: Whether to cut off gradients whose square would overflow. A
            `Moment(squares=True)` implies it.
        every_step: Whether the rule also runs on leaves that have no gradient or were frozen on
            resume, as one that follows the weights must. Its result for them is dropped.
        matrices: `True`, or a routing as in `route_matrices`, for a rule that acts on hidden
            matrices alone. The functions in `state` are then also given the leaf's `MatrixAxes`.
        random_seed: The seed behind `Leaf.key`.
        extra_args: Keyword arguments of `update` to pass on as settings. Of a tree like the
            params, the rule gets its entry, and `prepare` nothing.
        stage_name: The stage's key in checkpoints, if not the rule's name.
        **settings: Floats, scalar arrays, schedules and `Decay`s reach the rule as scalars of the
            leaf's precision. Anything else must be hashable and arrives as it is.

    Example:
        >>> def signum(leaf, state, decay):
        ...     state.mu = decay.average(state.mu, leaf.direction)
        ...     return jnp.sign(state.mu)
        >>> state, decay = {"mu": gradtx.Moment()}, gradtx.Decay(0.9)
        >>> stage = gradtx.lift(signum, kind="gradient", state=state, decay=decay)
        >>> tx = gradtx.chain(stage, gradtx.scale_by_learning_rate(1e-3))
    """
    with blame(name := stage_name or rule.__name__.strip("_<>")):
        definition = Definition(
            rule,
            storage=check_as(Storage, "storage", storage),
            prepare=prepare,
            momentum=momentum,
            elementwise=elementwise,
            every_step=every_step,
            squares=squares_gradient,
        )
        if not (random_seed is None or is_traced(random_seed)):
            random_seed = Whole(0)("random_seed", random_seed) % 2**31
        router = None if matrices is False else Router.of(None if matrices is True else matrices)
        stage = Stage(name, "rule", kind, definition, router=router, random_seed=random_seed)
        return assemble([_completed(stage, state, scalars, extra_args, settings)], name)


def lift_tree(
    function: Callable[..., Signals],
    /,
    *,
    kind: Kind | None = None,
    inner: optax.GradientTransformation | None = None,
    build_inner: Callable[..., optax.GradientTransformation] | None = None,
    state: Mapping[str, Slot] | None = None,
    scalars: Mapping[str, Any] | None = None,
    squares_gradient: bool = False,
    bounds_result: bool = False,
    every_step: bool = False,
    extra_args: Sequence[str] = (),
    stage_name: str | None = None,
    **settings: Any,
) -> Transformation:
    """Makes a transformation from a function that sees all leaves at once, or wraps a chain.

    Args:
        function: `function(signals, state, **settings)` takes `Signals` and a `State` with the
            scalars, and returns the signals to hand on.
        kind: What the function itself is, as in `declare`. An inner chain speaks for itself.
        inner: A transformation that runs next. It keeps its own count, which a gate stops.
        build_inner: In place of `inner`, a function from the settings to it.
        bounds_result: Whether no square of what it hands on can overflow, as after clipping.
        state: Per-leaf state for `Signals.visit`. `lift` describes it and the other arguments.

    Example:
        >>> def skip_large(signals, state, limit):
        ...     return signals.gated(signals.norm() < limit)
        >>> tx = gradtx.lift_tree(skip_large, kind="gradient", inner=gradtx.adam(1e-3), limit=10.0)
    """
    with blame(name := stage_name or function.__name__.strip("_<>")):
        definition = Definition(
            function, every_step=every_step, squares=squares_gradient, bounds_result=bounds_result
        )
        stages = None if inner is None else stages_of(inner)
        stage = Stage(name, "tree", kind, definition, inner=stages, build_inner=build_inner)
        stage = _completed(stage, state, scalars, extra_args, settings)
        return assemble([_outlined(stage) if build_inner else stage], name)


def _completed(
    stage: Stage, state: Any, scalars: Any, extra_args: Sequence[str], settings: dict[str, Any]
) -> Stage:
    """`stage` with the declarations that both forms share, once they are checked."""
    if stage.kind is not None:
        check_kind(stage.kind)
    for name, value in settings.items():
        if isinstance(value, Decay):
            settings[name] = dataclasses.replace(value, keep=check_as(Fraction, name, value.keep))
        elif isinstance(value, np.floating | np.ndarray | jax.Array):
            settings[name] = check_as(Finite, name, value)
    slots, scalars = dict(state or {}), dict(scalars or {})
    moments = [slot for slot in slots.values() if isinstance(slot, Moment)]
    if unknown := {moment.initial for moment in moments} - {None, "param", *settings}:
        raise InputError(f"a Moment starts from {unknown.pop()!r}, which is not a setting.")
    if taken := slots.keys() & scalars.keys() or {*slots, *scalars} & {"inner"}:
        raise InputError(f"the state cannot have another entry named {taken.pop()!r}.")
    traced, static = split_settings(settings)
    squares = stage.definition.squares or any(moment.squares for moment in moments)
    return dataclasses.replace(
        stage,
        definition=stage.definition._replace(
            static_settings=static, slots=tuple(slots.items()), squares=squares
        ),
        traced_settings=traced,
        scalars=scalars,
        extra_args=(extra_args,) if isinstance(extra_args, str) else tuple(extra_args),
    )


def _outlined(stage: Stage) -> Stage:
    """`stage` with the inner stages that hold at every step, for the plan to read.

    Schedules stand in as traced numbers, so that nothing rests on their first value.
    """
    outline: list[Stage] = []

    def untraced(inner: Stage) -> Stage:
        values = inner.traced_settings, inner.definition, inner.random_seed
        settings, definition, seed = jax.tree.map(lambda x: "traced" if is_traced(x) else x, values)
        return dataclasses.replace(
            inner,
            traced_settings=settings,
            definition=definition,
            random_seed=seed,
            pair=None,
            inner=inner.inner and tuple(map(untraced, inner.inner)),
        )

    def build(number: Any) -> None:
        assert stage.build_inner
        settings = setting_at(
            jax.tree.map(
                lambda x: number if callable(x) else x, stage.traced_settings, is_leaf=callable
            ),
            0,
        )
        tx = stage.build_inner(**settings, **dict(stage.definition.static_settings))
        outline.extend(map(untraced, stages_of(tx)))

    jax.eval_shape(build, 0.0)
    return dataclasses.replace(stage, inner=tuple(outline))
