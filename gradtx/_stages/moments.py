"""Stages built on the moving average of the gradient or of its square."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx._compute.arithmetic import divide, sqrt, square
from gradtx._core.decay import Decay
from gradtx._core.leaf import Leaf
from gradtx._core.lift import lift
from gradtx._core.pairs import stages_of
from gradtx._core.state import Moment, Slot, State
from gradtx._core.transformation import Transformation, assemble, transformation
from gradtx._inputs.checks import Flag, Fraction, NonNegative, Storage, checked
from gradtx._stages.scaling import unless_zero


def edit(rule: Any, state: Mapping[str, Slot], storage: Storage, **more: Any) -> Transformation:
    """Lifts a cheap rule that keeps moments and only edits the gradient."""
    return lift(rule, kind="gradient", state=state, storage=storage, elementwise=True, **more)


def _scale_by_momentum(leaf: Leaf, state: State, decay: Decay, nesterov: bool) -> Array:
    state.mu = decay.average(state.mu, leaf.direction)
    return decay.look_ahead(state.mu, leaf.direction) if nesterov else decay.correct(state.mu)


def _momentum(name: str, decay: Decay, nesterov: bool, storage: Storage) -> Transformation:
    settings: dict[str, Any] = {"decay": decay, "nesterov": nesterov, "stage_name": name}
    return edit(_scale_by_momentum, {"mu": Moment()}, storage, momentum="mu", **settings)


@transformation
def scale_by_momentum(
    decay: Fraction = 0.9,
    bias_correction: Flag = False,
    *,
    nesterov: Flag = False,
    storage: Storage = "float32",
) -> Transformation:
    """Replaces the direction x with its moving average, V ← βV + (1-β)x.

    Later stages can still see the gradient that went in.

    Args:
        decay: β.
        bias_correction: Whether to divide by 1 - βᵗ, which undoes the start at zero.
        nesterov: Whether to look one step ahead, with βV + (1-β)x.
        storage: How V is kept between steps: "float32", "bfloat16" or "int8".
    """
    return _momentum("scale_by_momentum", Decay(decay, bias_correction), nesterov, storage)


def heavy_ball(decay: Fraction | None, nesterov: bool, storage: Storage) -> list[Transformation]:
    """Momentum that sums where `scale_by_momentum` averages: V ← βV + x. No stage for `None`."""
    if decay is None:
        return []
    return [_momentum("heavy_ball", Decay(decay, rate=1.0), nesterov, storage)]


@checked
def ewa(
    decay: Fraction = 0.9, bias_correction: Flag = True, *, storage: Storage = "float32"
) -> Transformation:
    """The exponentially weighted average of any series: V ← βV + (1-β)x.

    It averages over about 1/(1-β) values. `update(x, state)` returns the average so far.

    Args:
        decay: β.
        bias_correction: Whether to return V/(1 - βᵗ), which undoes the start at zero.

    Example:
        >>> average = gradtx.ewa(0.5)
        >>> state = average.init(0)
        >>> for temperature in [10, 16]:
        ...     smooth, state = average.update(temperature, state)
        >>> round(float(smooth), 3)
        14.0
    """
    slow = Decay(decay, bias_correction, dithered=True)
    stages = stages_of(_momentum("scale_by_momentum", slow, False, storage))
    return assemble(stages, "ewa", is_series=True)


def _scale_by_rms(
    leaf: Leaf,
    state: State,
    decay: Decay,
    eps: Array,
    initial_scale: Array,
    eps_root: Array | None,
    eps_in_sqrt: bool,
    centered: bool,
    _root_may_be_zero: bool,
) -> Array:
    if centered:
        # Welford's update. The mean square less the squared mean would cancel, even below zero.
        state.mean = decay.average(state.mean, leaf.gradient)
        weight = decay.weight if decay.bias_correction else 1
        past = weight - decay.rate
        gain = jnp.where(past > 0, divide(weight, past), 0)
        deviation = leaf.gradient - decay.correct(state.mean)
        state.variance = decay.average(state.variance, gain * square(deviation))
    else:
        state.nu = decay.average(state.nu, square(leaf.gradient))
    nu = decay.correct(state.variance if centered else state.nu)
    nu = nu if eps_root is None else nu + eps_root
    root = sqrt(nu + eps) if eps_in_sqrt else sqrt(nu) + eps
    return divide(leaf.direction, root) if _root_may_be_zero else leaf.direction / root


@transformation
def scale_by_rms(
    decay: Fraction = 0.999,
    eps: NonNegative = 1e-8,
    initial_scale: NonNegative = 0.0,
    eps_in_sqrt: Flag = False,
    bias_correction: Flag = False,
    *,
    eps_root: NonNegative = 0.0,
    centered: Flag = False,
    storage: Storage = "float32",
) -> Transformation:
    """Divides the direction by √S + ε, where S ← βS + (1-β)g² and g is the gradient.

    Args:
        decay: β.
        eps: ε.
        initial_scale: The first value of S.
        eps_in_sqrt: Whether to divide by √(S + ε) instead.
        bias_correction: Whether to divide S by 1 - βᵗ, which undoes the start at zero.
        eps_root: Added to S under the root, whatever `eps_in_sqrt` is.
        centered: Whether S is the variance of g rather than its mean square.
        storage: How S is kept between steps: "float32", "bfloat16" or "int8".
    """
    nu = Moment(squares=True, initial="initial_scale")
    return edit(
        _scale_by_rms,
        {"mean": Moment(), "variance": nu} if centered else {"nu": nu},
        storage,
        decay=Decay(decay, bias_correction),
        eps=eps,
        initial_scale=initial_scale,
        eps_root=unless_zero(eps_root),
        eps_in_sqrt=eps_in_sqrt,
        centered=centered,
        _root_may_be_zero=not (isinstance(eps, float) and eps > 1e-37),
    )
