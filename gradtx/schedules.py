"""Schedules: functions from the count of past updates to a value.

Any numeric hyperparameter takes one, or any other callable of the step. Their own settings may be
traced. A phase of no steps is over at once, and lengths may exceed the range of int32.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx._compute.arithmetic import divide, power
from gradtx._inputs.checks import (
    Flag,
    InputError,
    Length,
    Scalar,
    Schedule,
    Value,
    check_as,
    checked,
)


def _as_float(x: Any) -> Array:
    return jnp.asarray(float(x) if isinstance(x, int) else x, float)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Curve:
    """A schedule that compares, hashes and pickles by its settings."""

    name: str = dataclasses.field(metadata={"static": True})
    formula: Callable[..., Array] = dataclasses.field(metadata={"static": True})
    levels: tuple[Any, ...]
    """The values that it moves between, which a hyperparameter checks against its range."""
    shape: tuple[Any, ...]

    def __call__(self, step: Any) -> Array:
        return _evaluate(self, float(step) if isinstance(step, int) else step)

    def __repr__(self) -> str:
        return f"{self.name}({' to '.join(map(str, self.levels))}, {self.shape})"


@jax.jit(inline=True)
def _evaluate(curve: _Curve, step: Any) -> Array:
    return curve.formula(*map(_as_float, (step, *curve.levels, *curve.shape)))


def _left(step: Array, length: Array) -> Array:
    """The share of a phase that is still ahead, `step` steps after its start."""
    return jnp.where(
        step <= 0,
        jnp.where((step == 0) & (length == 0), 0, 1),
        jnp.maximum(divide(length - step, length), 0),
    )


def _mix(start: Array, end: Array, left: Array) -> Array:
    return start * left + end * (1 - left)


def _constant(step: Array, value: Array) -> Array:
    return jnp.full_like(step, value)


def _linear(step: Array, start: Array, end: Array, length: Array, begin: Any = 0) -> Array:
    step = step - begin
    # The share that is done is formed on its own, so that a long warm-up starts accurately.
    done = jnp.where(step >= length, 1, jnp.maximum(divide(step, length), 0))
    return start * _left(step, length) + end * done


def _cosine(step: Array, start: Array, end: Array, length: Array, exponent: Array) -> Array:
    # The square of this sine is (1 + cos)/2, without the cancellation.
    wave = jnp.sin(jnp.pi / 2 * _left(step, length))
    return _mix(start, end, power(wave, 2 * exponent))


def _exponential(step: Array, start: Array, *rest: Array) -> Array:
    *end, length, rate, begin, staircase = rest
    step, span = jnp.maximum(step - begin, 0), jnp.where(length == 0, 1, length)
    value = start * rate ** jnp.where(staircase > 0, step // span, step / span)
    if not end:
        return value
    return jnp.where(rate < 1, jnp.maximum(value, end[0]), jnp.minimum(value, end[0]))


def _warmup_cosine(
    step: Array, start: Array, peak: Array, end: Array, warmup: Array, total: Array, exponent: Array
) -> Array:
    decay = _cosine(step - warmup, peak, end, total - warmup, exponent)
    return jnp.where(step < warmup, _linear(step, start, peak, warmup), decay)


def _warmup_stable_decay(
    step: Array, start: Array, peak: Array, end: Array, warmup: Array, stable: Array, decay: Array
) -> Array:
    after = _linear(step, peak, end, decay, warmup + stable)
    return jnp.where(step < warmup, _linear(step, start, peak, warmup), after)


@checked
def constant_schedule(value: Value) -> Schedule:
    """Always `value`."""
    return _Curve("constant_schedule", _constant, (value,), ())


@checked
def linear_schedule(
    init_value: Value, end_value: Value, transition_steps: Length, transition_begin: Length = 0
) -> Schedule:
    """A straight line over `transition_steps` steps, starting at step `transition_begin`.

    Example:
        >>> gradtx.linear_schedule(0.0, 1.0, 4)(jnp.arange(6))
        Array([0.  , 0.25, 0.5 , 0.75, 1.  , 1.  ], dtype=float32)
    """
    shape = transition_steps, transition_begin
    return _Curve("linear_schedule", _linear, (init_value, end_value), shape)


@checked
def exponential_decay(
    init_value: Value,
    transition_steps: Length,
    decay_rate: Length,
    transition_begin: Length = 0,
    staircase: Flag = False,
    end_value: Value | None = None,
) -> Schedule:
    """`init_value`, multiplied by `decay_rate` once in every `transition_steps` steps.

    Args:
        transition_begin: The step at which the decay starts.
        staircase: Whether to drop in whole stairs rather than smoothly.
        end_value: If given, the value at which to stop.
    """
    if isinstance(transition_steps, float) and transition_steps == 0:
        if end_value is None:
            raise InputError("transition_steps is 0, so there must be an end_value to jump to.")
        return linear_schedule(init_value, end_value, 0, transition_begin)
    if isinstance(decay_rate, float) and decay_rate == 0:
        raise InputError("decay_rate must be above 0, but is 0. For no decay, pass 1.")
    levels = (init_value,) if end_value is None else (init_value, end_value)
    shape = transition_steps, decay_rate, transition_begin, staircase
    return _Curve("exponential_decay", _exponential, levels, shape)


@checked
def cosine_decay_schedule(
    init_value: Value, decay_steps: Length, alpha: Value = 0.0, exponent: Length = 1.0
) -> Schedule:
    """Half a cosine, to the power `exponent`, from `init_value` to `alpha` times that."""
    levels = init_value, alpha * init_value
    return _Curve("cosine_decay_schedule", _cosine, levels, (decay_steps, exponent))


@checked
def warmup_constant_schedule(
    init_value: Value, peak_value: Value, warmup_steps: Length
) -> Schedule:
    """A straight line to `peak_value`, which then stays."""
    return _Curve("warmup_constant_schedule", _linear, (init_value, peak_value), (warmup_steps,))


@checked
def warmup_cosine_decay_schedule(
    init_value: Value,
    peak_value: Value,
    warmup_steps: Length,
    decay_steps: Length,
    end_value: Value = 0.0,
    exponent: Length = 1.0,
) -> Schedule:
    """A straight line to `peak_value`, then half a cosine to `end_value`.

    `decay_steps` is the length of the whole schedule, warm-up included.
    """
    known = isinstance(warmup_steps, float) and isinstance(decay_steps, float)
    if known and warmup_steps > decay_steps:
        raise InputError(
            f"warmup_steps ({warmup_steps:.15g}) is more than decay_steps ({decay_steps:.15g}), "
            "which counts the whole schedule, warm-up included. Raise decay_steps."
        )
    levels, shape = (init_value, peak_value, end_value), (warmup_steps, decay_steps, exponent)
    return _Curve("warmup_cosine_decay_schedule", _warmup_cosine, levels, shape)


@checked
def warmup_stable_decay_schedule(
    init_value: Value,
    peak_value: Value,
    warmup_steps: Length,
    stable_steps: Length,
    decay_steps: Length,
    end_value: Value = 0.0,
) -> Schedule:
    """A straight line to `peak_value`, a plateau, and a straight line to `end_value`.

    Each of the three lengths counts its own phase alone.
    """
    levels, shape = (init_value, peak_value, end_value), (warmup_steps, stable_steps, decay_steps)
    return _Curve("warmup_stable_decay_schedule", _warmup_stable_decay, levels, shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Joined:
    schedules: tuple[Schedule, ...]
    boundaries: tuple[Any, ...]

    @property
    def levels(self) -> list[Any]:
        """A part that declares none stands for itself."""
        return [level for part in self.schedules for level in getattr(part, "levels", [part])]

    def __call__(self, step: Any) -> Array:
        value = _as_float(self.schedules[0](step))
        for boundary, schedule in zip(self.boundaries, self.schedules[1:], strict=True):
            # Each part counts in whole steps from 0, and is not asked about times before that.
            whole = isinstance(boundary, float) and boundary.is_integer() and boundary < 2**31
            since = (step if whole else _as_float(step)) - (int(boundary) if whole else boundary)
            own = max(since, 0) if isinstance(since, int) else jnp.maximum(since, 0)
            value = jnp.where(since < 0, value, _as_float(schedule(own)))
        return value

    def __repr__(self) -> str:
        return f"join_schedules({list(self.schedules)}, {list(self.boundaries)})"


@checked
def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[Scalar]) -> Schedule:
    """One schedule after another. Each counts its steps from the boundary at which it starts."""
    if len(schedules) != len(boundaries) + 1 or not all(map(callable, schedules)):
        raise InputError(
            f"there must be one boundary between each two schedules, but got {list(schedules)} "
            f"and {list(boundaries)}. For a plain number, use constant_schedule."
        )
    steps = tuple(check_as(Length, "boundaries", boundary) for boundary in boundaries)
    if any(a > b for a, b in itertools.pairwise(x for x in steps if isinstance(x, float))):
        raise InputError(f"boundaries must rise, as steps from the start, but are {boundaries}.")
    return _Joined(tuple(schedules), steps)
