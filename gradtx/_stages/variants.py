"""The stage that sets each relative of Adam or RMSProp apart. Their docstrings say what it does."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx._compute.arithmetic import divide, saturated, sqrt, square
from gradtx._core.decay import Decay
from gradtx._core.leaf import Leaf
from gradtx._core.lift import lift
from gradtx._core.state import Moment, Slot, State
from gradtx._core.transformation import Transformation
from gradtx._inputs.checks import Storage
from gradtx._stages.moments import edit

_NU: dict[str, Slot] = {"nu": Moment(squares=True)}


def _scale_by_peak_rms(
    leaf: Leaf, state: State, decay: Decay, eps: Array, eps_root: Array
) -> Array:
    state.nu = decay.average(state.nu, square(leaf.gradient))
    state.peak = jnp.maximum(state.peak, decay.correct(state.nu))
    return divide(leaf.direction, sqrt(state.peak + eps_root) + eps)


def scale_by_peak_rms(
    b2: Any, corrected: bool, eps: Any, eps_root: Any, storage: Storage
) -> Transformation:
    state = _NU | {"peak": Moment(squares=True)}
    return edit(
        _scale_by_peak_rms, state, storage, decay=Decay(b2, corrected), eps=eps, eps_root=eps_root
    )


def _scale_by_max(leaf: Leaf, state: State, decay: Array, eps: Array) -> Array:
    state.nu = jnp.maximum(decay * state.nu, jnp.abs(leaf.gradient) + eps)
    return divide(leaf.direction, state.nu)


def scale_by_max(b2: Any, eps: Any, storage: Storage) -> Transformation:
    return edit(_scale_by_max, _NU, storage, decay=b2, eps=eps)


def _scale_by_rectified_rms(
    leaf: Leaf, state: State, decay: Decay, eps: Array, eps_root: Array, damping: Array
) -> Array:
    state.nu = decay.average(state.nu, square(leaf.gradient))
    adaptive = divide(leaf.direction, sqrt(decay.correct(state.nu) + eps_root) + eps)
    return jnp.where(damping > 0, damping * adaptive, leaf.direction)


def _langevin(x: Array) -> Array:
    """coth x - 1/x for x up to 1, by a continued fraction, which does not cancel."""
    rest = jnp.full_like(x, 19)
    for n in range(17, 1, -2):
        rest = n + x * x / rest
    return x / rest


def _rectify(count: Array, state: State, decay: Decay, threshold: Array, **rest: Array) -> Any:
    """RAdam's damping, from the degrees of freedom ρ of S. It is 0 while they are too few."""
    t, limit = count.astype(threshold.dtype) + 1, 2 / decay.rate - 1
    half = jnp.minimum(-jnp.log1p(-decay.rate) / 2, 30)
    # ρ = limit - 2tβᵗ/(1 - βᵗ). While βᵗ is near 1 that cancels, so it is formed as t - lack.
    lack = t * _langevin(jnp.minimum(t * half, 1)) - _langevin(jnp.minimum(half, 1))
    late = limit - 2 * t / jnp.expm1(jnp.minimum(2 * t * half, 60))
    freedom = jnp.where(t * half < 1, t - lack, late)
    is_ready = jnp.where(t * half < 1, t - threshold >= lack, late >= threshold) & (freedom > 4)
    variance = divide((freedom - 4) * (freedom - 2) * limit, (limit - 4) * (limit - 2) * freedom)
    return rest | {"decay": decay, "damping": sqrt(jnp.where(is_ready, variance, 0))}


def scale_by_rectified_rms(
    b2: Any, eps: Any, eps_root: Any, threshold: Any, storage: Storage
) -> Transformation:
    settings = {"decay": Decay(b2, True), "eps": eps, "eps_root": eps_root, "threshold": threshold}
    return edit(_scale_by_rectified_rms, _NU, storage, prepare=_rectify, **settings)


def _scale_by_belief(leaf: Leaf, state: State, decay: Decay, eps: Array, eps_root: Array) -> Array:
    state.nu = decay.average(
        state.nu, square(leaf.gradient - leaf.momentum) + eps_root / decay.rate
    )
    return divide(leaf.direction, sqrt(decay.correct(state.nu)) + eps)


def scale_by_belief(b2: Any, eps: Any, eps_root: Any, storage: Storage) -> Transformation:
    return edit(_scale_by_belief, _NU, storage, decay=Decay(b2, True), eps=eps, eps_root=eps_root)


def _scale_by_total(leaf: Leaf, state: State, initial: Array, eps: Array) -> Array:
    state.nu = saturated(state.nu + square(leaf.gradient))
    return divide(leaf.direction, sqrt(state.nu + eps))


def scale_by_total(initial: Any, eps: Any, storage: Storage) -> Transformation:
    total = Moment(squares=True, initial="initial")
    return edit(_scale_by_total, {"nu": total}, storage, initial=initial, eps=eps)


def _scale_by_past_steps(leaf: Leaf, state: State, decay: Decay, eps: Array) -> Array:
    state.nu = decay.average(state.nu, square(leaf.direction_again()) * (state.nu + eps))
    # The step needs the old average plus eps. Solving for it lets the state be updated in place.
    old = divide(state.nu + decay.keep * eps, decay.average(1.0, square(leaf.direction)))
    return leaf.direction * sqrt(old)


def scale_by_past_steps(rho: Any, eps: Any, storage: Storage) -> Transformation:
    return edit(_scale_by_past_steps, _NU, storage, decay=Decay(rho), eps=eps)


def _add_slow_momentum(leaf: Leaf, state: State, decay: Decay, alpha: Array) -> Array:
    state.slow = decay.average(state.slow, leaf.gradient)
    return leaf.direction + alpha * state.slow


def add_slow_momentum(b3: Any, alpha: Any, storage: Storage) -> Transformation:
    return edit(_add_slow_momentum, {"slow": Moment()}, storage, decay=Decay(b3), alpha=alpha)


def _blended_momentum(leaf: Leaf, state: State, b1: Array, b2: Decay) -> Array:
    state.mu = b2.average(state.mu, leaf.direction)
    # Blending the new average by b1/b2 equals blending the old one by b1, and works in place.
    return Decay(b1 / b2.keep, rate=1 - b1 / b2.keep).average(state.mu, leaf.direction)


def blended_momentum(b1: Any, b2: Any, storage: Storage) -> Transformation:
    settings = {"b1": b1, "b2": Decay(b2), "momentum": "mu", "storage": storage}
    return lift(_blended_momentum, kind="gradient", state={"mu": Moment()}, **settings)
