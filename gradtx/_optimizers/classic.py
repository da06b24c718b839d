"""Gradient descent, momentum and RMSProp."""

from typing import Any

from gradtx._core.checks import Flag, Fraction, NonNegative
from gradtx._core.transformation import transformation
from gradtx._stages.moments import heavy_ball, scale_by_momentum, scale_by_rms
from gradtx._stages.scaling import scale_by_learning_rate


@transformation
def sgd(
    learning_rate: NonNegative, momentum: Fraction | None = None, nesterov: Flag = False
) -> list[Any]:
    """Gradient descent: θ ← θ - αg.

    Args:
        learning_rate: α.
        momentum: If given, the β of the heavy ball V ← βV + g, which takes the place of g. Its
            steps are 1/(1-β) times those of `sgd_momentum`.
        nesterov: Whether the heavy ball looks one step ahead.

    Example:
        >>> tx = gradtx.sgd(0.5)
        >>> params = jnp.array([1.0, 2.0])
        >>> updates, state = tx.update(jnp.ones(2), tx.init(params), params)
        >>> gradtx.apply_updates(params, updates)
        Array([0.5, 1.5], dtype=float32)
    """
    return [*heavy_ball(momentum, nesterov), scale_by_learning_rate(learning_rate)]


@transformation
def sgd_momentum(
    learning_rate: NonNegative, decay: Fraction = 0.9, *, nesterov: Flag = False
) -> list[Any]:
    """Gradient descent on the averaged gradient: V ← βV + (1-β)g, θ ← θ - αV.

    Args:
        learning_rate: α.
        decay: β.
        nesterov: Whether to look one step ahead.
    """
    return [scale_by_momentum(decay, nesterov=nesterov), scale_by_learning_rate(learning_rate)]


@transformation
def rmsprop(
    learning_rate: NonNegative,
    decay: Fraction = 0.999,
    eps: NonNegative = 1e-8,
    initial_scale: NonNegative = 0.0,
    eps_in_sqrt: Flag = False,
    centered: Flag = False,
    momentum: Fraction | None = None,
    nesterov: Flag = False,
    bias_correction: Flag = False,
) -> list[Any]:
    """RMSProp: S ← βS + (1-β)g², θ ← θ - αg/(√S + ε).

    `rmsprop(α, decay=0.9, eps_in_sqrt=True)` is Optax's default. `scale_by_rms` describes the
    settings of S; `momentum` and `nesterov` add a heavy ball over the steps, as in `sgd`.
    """
    return [
        scale_by_rms(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=centered),
        scale_by_learning_rate(learning_rate),
        *heavy_ball(momentum, nesterov),
    ]
