"""Skipping steps whose gradients would do harm."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from gradtx._compute.arithmetic import divide, sqrt
from gradtx._compute.sharding import AxisName
from gradtx._core.decay import Decay
from gradtx._core.flow import Flow
from gradtx._core.plan import Plan
from gradtx._core.stage import Stage, tick
from gradtx._core.transformation import stages_of, transformation
from gradtx._inputs.checks import AboveOne, Fraction, NonNegative


class Guard(Stage):
    """Runs the inner chain behind a gate, which costs no buffers where a branch would."""

    def init(self, plan: Plan) -> Any:
        counts = {name: jnp.zeros((), jnp.int32) for name in ("skipped", "skipped_in_a_row")}
        return counts | {"last_norm": jnp.zeros((), jnp.float32), "inner": plan.init(self.inner)}

    def judge(self, flow: Flow, norm: Array, state: Any) -> tuple[Array, dict[str, Array]]:
        """Whether to take the step, and any statistics to keep."""
        return jnp.isfinite(norm), {}

    def update(self, flow: Flow, state: Any) -> Any:
        members = flow.select(self)
        norm = flow.norm(members, self.option("axis_name"))
        good, new = self.judge(flow, jax.lax.stop_gradient(norm), state)
        with flow.gated(good):
            inner = flow.run(self.inner, state["inner"])
        flow.zero_unless(flow.select(self), good)
        new["skipped"] = tick(state["skipped"], ~good)
        new["skipped_in_a_row"] = jnp.where(good, 0, tick(state["skipped_in_a_row"]))
        new["last_norm"] = norm
        return flow.commit_entries(new, state) | {"inner": inner}


@transformation
def skip_nonfinite(tx: optax.GradientTransformation, *, axis_name: AxisName = None) -> Stage:
    """Runs `tx`, but leaves the weights and its state untouched when a gradient has NaN or inf.

    It never gives up. `metrics` reports the skipped steps, in all and in a row.

    Args:
        tx: Any transformation.
        axis_name: Inside `shard_map` or `pmap`, the axes over which the leaves are split.
    """
    return Guard(name="skip_nonfinite", inner=stages_of(tx), options=(("axis_name", axis_name),))


_STATISTICS = ("seen", "weight", "mean", "variance")


class SpikeGuard(Guard):
    def init(self, plan: Plan) -> Any:
        return super().init(plan) | {name: jnp.zeros((), jnp.float32) for name in _STATISTICS}

    def judge(self, flow: Flow, norm: Array, state: Any) -> tuple[Array, dict[str, Array]]:
        numbers = {name: self.number(name, flow) for name in self.numbers}
        return _judge_spike(norm, {name: state[name] for name in _STATISTICS}, **numbers)


@jax.jit(inline=True)
def _judge_spike(
    norm: Array, old: dict[str, Array], sigmas: Any, min_ratio: Any, decay: Any, warmup_steps: Any
) -> tuple[Array, dict[str, Array]]:
    informative = jnp.isfinite(norm) & (norm > 0)
    gap = jnp.log(jnp.where(informative, norm, 1)) - old["mean"]
    limit = jnp.maximum(sigmas * sqrt(old["variance"]), jnp.log(min_ratio))
    armed = old["seen"] >= jnp.maximum(warmup_steps, 1)
    good = jnp.isfinite(norm) & ~(armed & informative & (gap > limit))
    # An outlier counts as if it lay at the limit: one hardly moves the statistics, but a lasting
    # change of scale is accepted after a few steps.
    gap = jnp.where(armed, jnp.clip(gap, -limit, limit), gap)
    fading = Decay(decay, bias_correction=True).at(0).advance(old["weight"])
    share = divide(fading.rate, fading.weight)
    new = {
        "seen": old["seen"] + 1,
        "weight": fading.weight,
        "mean": old["mean"] + share * gap,
        "variance": (1 - share) * (old["variance"] + share * gap**2),
    }
    return good, {name: jnp.where(informative, new[name], old[name]) for name in new}


@transformation
def skip_spikes(
    tx: optax.GradientTransformation,
    sigmas: NonNegative = 6.0,
    *,
    min_ratio: AboveOne = 3.0,
    decay: Fraction = 0.98,
    warmup_steps: NonNegative = 10,
    axis_name: AxisName = None,
) -> Stage:
    """Like `skip_nonfinite`, but also skips gradients whose norm is far above the recent ones.

    It keeps a moving mean and variance of the logarithm of the norm. A lasting rise is accepted
    after some skipped steps, so training cannot stall.

    Args:
        tx: Any transformation.
        sigmas: A spike lies more than this many standard deviations above the mean,
        min_ratio: and is more than this many times the typical norm.
        decay: The decay of the statistics.
        warmup_steps: The number of gradients to see before skipping any finite one.
        axis_name: Inside `shard_map` or `pmap`, the axes over which the leaves are split.
    """
    numbers = {
        "sigmas": sigmas,
        "min_ratio": min_ratio,
        "decay": decay,
        "warmup_steps": warmup_steps,
    }
    options = (("axis_name", axis_name),)
    return SpikeGuard(name="skip_spikes", inner=stages_of(tx), numbers=numbers, options=options)
