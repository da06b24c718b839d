"""Prodigy's estimate of the distance to the solution."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx import _cpu
from gradtx._compute.arithmetic import divide, saturated, sqrt
from gradtx._core.decay import Decay
from gradtx._core.leaf import Leaf
from gradtx._core.lift import lift_tree
from gradtx._core.signals import Signals
from gradtx._core.state import Moment, State
from gradtx._core.transformation import Transformation, chain
from gradtx._inputs.checks import Storage
from gradtx._inputs.masks import Mask
from gradtx._stages.moments import scale_by_momentum, scale_by_rms
from gradtx._stages.scaling import add_decayed_weights, scale


def _evidence(leaf: Leaf, state: State, decay: Array, gain: Array) -> list[Array]:
    """How far the gradient points back to the origin, and the L1 norm of the summed gradients."""
    state.total = saturated(decay * state.total + gain * leaf.direction)
    along = jnp.real(jnp.conj(leaf.direction) * (state.origin - leaf.exact_param))
    is_in_memory = leaf.direction is leaf._input.signal.direction and leaf._input.exact is None
    return _cpu.sums((along, jnp.abs(state.total)), 1 if is_in_memory else 16)


def _prodigy(
    signals: Signals,
    state: State,
    rate: Any,
    b1: Decay,
    b2: Decay,
    b3: Any,
    eps: Any,
    first: Any,
    coefficient: Any,
    safeguard_warmup: bool,
    weight_decay: Any,
    adamw: tuple[Any, ...],
) -> Signals:
    """Runs AdamW on gradients, and with steps, that are scaled by the estimated distance."""
    distance, b3 = state.distance, b2.keep**0.5 if b3 is None else b3
    size, growth = distance * sqrt(b2.weight) * b1.gain, distance / first
    gain = growth * (distance if safeguard_warmup else size * rate)
    signals, sums = signals.visit(_evidence, decay=b3, gain=gain)
    along, spread = sums or (0.0, jnp.zeros_like(distance))
    numerator = b3 * state.numerator + growth * size * rate * along
    state.numerator = jnp.where(jnp.isfinite(numerator), numerator, state.numerator)
    state.distance = jnp.maximum(distance, coefficient * divide(state.numerator, spread))
    inner = _adamw(b1.keep, b2.keep, lambda _: state.distance * eps, weight_decay, *adamw)
    return signals.scaled(distance).with_inner(chain(inner, scale(lambda _: size)))


def _adamw(
    b1: Any, b2: Any, eps: Any, weight_decay: Any, mask: Mask, storage: Storage
) -> Transformation:
    return chain(
        scale_by_momentum(b1, storage=storage),
        scale_by_rms(b2, eps, storage=storage),
        add_decayed_weights(weight_decay, mask),
    )


def _first_distance(first: Any, **_: Any) -> Any:
    return first


def scale_by_distance(
    b1: Any, b2: Any, weight_decay: Any, mask: Mask, storage: Storage, **settings: Any
) -> Transformation:
    return lift_tree(
        _prodigy,
        kind="gradient",
        inner=_adamw(b1, b2, 0, weight_decay, mask, storage),
        state={"total": Moment(), "origin": Moment(initial="param")},
        scalars={"numerator": 0.0, "distance": _first_distance},
        b1=Decay(b1, bias_correction=True),
        b2=Decay(b2, bias_correction=True),
        weight_decay=weight_decay,
        adamw=(mask, storage),
        **settings,
    )
