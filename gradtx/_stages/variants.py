"""The stage that sets each relative of Adam or RMSProp apart. Their docstrings say what it does."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx._compute.arithmetic import divide, sqrt, square
from gradtx._core.decay import Decay
from gradtx._core.rule import make_rule
from gradtx._core.stage import Stage
from gradtx._inputs.checks import Storage
from gradtx._lift.kernel import Leaf
from gradtx._lift.slots import Moment, Slot, State

_NU: dict[str, Slot] = {"nu": Moment(squares=True)}


def _stage(
    rule: Callable[..., Array], state: dict[str, Slot], storage: Storage, **settings: Any
) -> Stage:
    return make_rule(rule, settings, state, storage=storage, elementwise=True)


def _scale_by_peak_rms(
    leaf: Leaf, state: State, decay: Decay, eps: Array, eps_root: Array
) -> Array:
    state.nu = decay.average(state.nu, square(leaf.gradient))
    state.peak = jnp.maximum(state.peak, decay.correct(state.nu))
    return divide(leaf.direction, sqrt(state.peak + eps_root) + eps)


def scale_by_peak_rms(b2: Any, corrected: bool, eps: Any, eps_root: Any, storage: Storage) -> Stage:
    state = _NU | {"peak": Moment(squares=True)}
    return _stage(
        _scale_by_peak_rms, state, storage, decay=Decay(b2, corrected), eps=eps, eps_root=eps_root
    )


def _scale_by_max(leaf: Leaf, state: State, decay: Array, eps: Array) -> Array:
    state.nu = jnp.maximum(decay * state.nu, jnp.abs(leaf.gradient) + eps)
    return divide(leaf.direction, state.nu)


def scale_by_max(b2: Any, eps: Any, storage: Storage) -> Stage:
    return _stage(_scale_by_max, _NU, storage, decay=b2, eps=eps)


def _scale_by_rectified_rms(
    leaf: Leaf, state: State, decay: Decay, eps: Array, eps_root: Array, threshold: Array
) -> Array:
    state.nu = decay.average(state.nu, square(leaf.gradient))
    t = leaf.count.astype(eps.dtype) + 1
    limit = 2 / decay.rate - 1
    log_fade = t * jnp.log1p(-decay.rate)
    freedom = limit + 2 * t * jnp.exp(log_fade) / jnp.expm1(log_fade)
    ready = (freedom >= threshold) & (freedom > 4)
    variance = divide((freedom - 4) * (freedom - 2) * limit, (limit - 4) * (limit - 2) * freedom)
    adaptive = divide(leaf.direction, sqrt(decay.correct(state.nu) + eps_root) + eps)
    return jnp.where(ready, sqrt(jnp.where(ready, variance, 0)) * adaptive, leaf.direction)


def scale_by_rectified_rms(
    b2: Any, eps: Any, eps_root: Any, threshold: Any, storage: Storage
) -> Stage:
    settings = {"decay": Decay(b2, True), "eps": eps, "eps_root": eps_root, "threshold": threshold}
    return _stage(_scale_by_rectified_rms, _NU, storage, **settings)


def _scale_by_belief(leaf: Leaf, state: State, decay: Decay, eps: Array, eps_root: Array) -> Array:
    state.nu = decay.average(
        state.nu, square(leaf.gradient - leaf.momentum) + eps_root / decay.rate
    )
    return divide(leaf.direction, sqrt(decay.correct(state.nu)) + eps)


def scale_by_belief(b2: Any, eps: Any, eps_root: Any, storage: Storage) -> Stage:
    return _stage(_scale_by_belief, _NU, storage, decay=Decay(b2, True), eps=eps, eps_root=eps_root)


def _scale_by_total(leaf: Leaf, state: State, initial: Array, eps: Array) -> Array:
    state.nu = state.nu + square(leaf.gradient)
    return divide(leaf.direction, sqrt(state.nu + eps))


def scale_by_total(initial: Any, eps: Any, storage: Storage) -> Stage:
    total = Moment(squares=True, initial="initial")
    return _stage(_scale_by_total, {"nu": total}, storage, initial=initial, eps=eps)


def _scale_by_past_steps(leaf: Leaf, state: State, decay: Decay, eps: Array) -> Array:
    state.nu = decay.average(state.nu, square(leaf.direction_again()) * (state.nu + eps))
    # The step needs the old average plus eps. Solving for it lets the state be updated in place.
    old = divide(state.nu + decay.keep * eps, decay.average(1.0, square(leaf.direction)))
    return leaf.direction * sqrt(old)


def scale_by_past_steps(rho: Any, eps: Any, storage: Storage) -> Stage:
    return _stage(_scale_by_past_steps, _NU, storage, decay=Decay(rho), eps=eps)


def _add_slow_momentum(leaf: Leaf, state: State, decay: Decay, alpha: Array) -> Array:
    state.slow = decay.average(state.slow, leaf.gradient)
    return leaf.direction + alpha * state.slow


def add_slow_momentum(b3: Any, alpha: Any, storage: Storage) -> Stage:
    return _stage(_add_slow_momentum, {"slow": Moment()}, storage, decay=Decay(b3), alpha=alpha)


def _blended_momentum(leaf: Leaf, state: State, b1: Array, b2: Decay) -> Array:
    state.mu = b2.average(state.mu, leaf.direction)
    # Blending the new average by b1/b2 equals blending the old one by b1, and works in place.
    return Decay(b1 / b2.keep).at(leaf.count).average(state.mu, leaf.direction)


def blended_momentum(b1: Any, b2: Any, storage: Storage) -> Stage:
    settings = {"b1": b1, "b2": Decay(b2)}
    return make_rule(_blended_momentum, settings, {"mu": Moment()}, storage=storage, momentum="mu")
