"""Skipping steps whose gradients would do harm."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from gradtx._compute.arithmetic import sqrt, tick
from gradtx._compute.sharding import AxisName
from gradtx._core.lift import lift_tree
from gradtx._core.signals import Signals
from gradtx._core.state import State
from gradtx._core.transformation import Transformation, transformation
from gradtx._inputs.checks import AboveOne, Fraction, NonNegative
from gradtx._precision.rounding import cast

_COUNTS = {"skipped": np.int32(0), "skipped_in_a_row": np.int32(0), "last_norm": np.float32(0)}
_STATISTICS = ("seen", "weight", "mean", "variance")
_GROWTH = 1.4
"""How far a spike that comes again raises the ratio that counts as normal."""
_MEMORY = 50
"""How many times longer than the statistics that ratio is remembered."""


def _take_if(is_good: Array, signals: Signals, state: State) -> Signals:
    state.skipped = tick(state.skipped, ~is_good)
    state.skipped_in_a_row = jnp.where(is_good, 0, tick(state.skipped_in_a_row))
    return signals.gated(is_good)


def _skip_nonfinite(signals: Signals, state: State, axis_name: AxisName) -> Signals:
    state.last_norm = signals.norm(axis_name)
    return _take_if(jnp.isfinite(state.last_norm), signals, state)


@transformation
def skip_nonfinite(
    tx: optax.GradientTransformation, *, axis_name: AxisName = None
) -> Transformation:
    """Runs `tx`, but leaves the weights and its state untouched when a gradient has NaN or inf.

    Later stages of the chain skip that step too. It never gives up. `metrics` reports the skipped
    steps, in all and in a row.

    Args:
        tx: Any transformation.
        axis_name: Inside `shard_map` or `pmap`, the axes over which the leaves are split.
    """
    return lift_tree(
        _skip_nonfinite, kind="gradient", inner=tx, scalars=_COUNTS, axis_name=axis_name
    )


def _skip_spikes(signals: Signals, state: State, axis_name: AxisName, **settings: Any) -> Signals:
    state.last_norm = signals.norm(axis_name)
    old = {name: getattr(state, name) for name in _STATISTICS}
    is_good, new = _judge(state.last_norm, state.skipped_in_a_row > 0, old, settings)
    for name, value in new.items():
        setattr(state, name, value)
    return _take_if(is_good, signals, state)


@jax.jit(inline=True)
def _judge(
    norm: Array, is_repeat: Array, old: Any, settings: Any
) -> tuple[Array, dict[str, Array]]:
    """Whether to take the step, and the next statistics of the norm's logarithm.

    `weight` is the ratio to the typical norm that recurring spikes have shown to be normal.
    """
    old, settings = jax.tree.map(lambda x: cast(x, norm.dtype), (old, settings))
    norm, rate = lax.stop_gradient(norm), 1 - settings["decay"]
    is_informative = jnp.isfinite(norm) & (norm > 0)
    gap = jnp.log(jnp.where(is_informative, norm, 1)) - old["mean"]
    limit = jnp.maximum(settings["sigmas"] * sqrt(old["variance"]), jnp.log(settings["min_ratio"]))
    learned = jnp.log(jnp.maximum(old["weight"], 1))
    bar = jnp.maximum(limit, learned)
    is_armed = old["seen"] >= jnp.maximum(settings["warmup_steps"], 1)
    is_good = jnp.isfinite(norm) & ~(is_armed & is_informative & (gap > bar))
    raised = jnp.where(
        is_armed & ~is_repeat & (gap > limit), jnp.minimum(gap, bar) + math.log(_GROWTH), 0
    )
    # An outlier counts as if it lay at the limit: one hardly moves the statistics, but a lasting
    # change of scale is accepted after a few steps.
    gap = jnp.where(is_armed, jnp.clip(gap, -limit, limit), gap)
    share = rate / (1 - settings["decay"] ** (old["seen"] + 1))
    new = {
        "seen": old["seen"] + 1,
        "weight": jnp.exp(jnp.minimum(jnp.maximum(learned * (1 - rate / _MEMORY), raised), 80)),
        "mean": old["mean"] + share * gap,
        "variance": jnp.maximum(1 - share, 0) * (old["variance"] + share * gap**2),
    }
    return is_good, {name: jnp.where(is_informative, new[name], old[name]) for name in new}


@transformation
def skip_spikes(
    tx: optax.GradientTransformation,
    sigmas: NonNegative = 6.0,
    *,
    min_ratio: AboveOne = 3.0,
    decay: Fraction = 0.98,
    warmup_steps: NonNegative = 10,
    axis_name: AxisName = None,
) -> Transformation:
    """Like `skip_nonfinite`, but also skips gradients whose norm is far above the recent ones.

    It keeps a moving mean and variance of the logarithm of the norm. A lasting rise is accepted
    after some skipped steps, and so is a spike that keeps coming back.

    Args:
        tx: Any transformation.
        sigmas: A spike lies more than this many standard deviations above the mean,
        min_ratio: and is more than this many times the typical norm.
        decay: The decay of the statistics.
        warmup_steps: The number of gradients to see before skipping any finite one.
        axis_name: Inside `shard_map` or `pmap`, the axes over which the leaves are split.
    """
    return lift_tree(
        _skip_spikes,
        kind="gradient",
        inner=tx,
        scalars=_COUNTS | dict.fromkeys(_STATISTICS, np.float32(0)),
        sigmas=sigmas,
        min_ratio=min_ratio,
        decay=decay,
        warmup_steps=warmup_steps,
        axis_name=axis_name,
    )
