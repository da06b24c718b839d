"""Gradient descent, and its variants with one kind of moment."""

from typing import Any

from gradtx._core.transformation import transformation
from gradtx._inputs.checks import Flag, Fraction, NonNegative, PositiveFraction, Storage
from gradtx._inputs.masks import Mask
from gradtx._stages import variants
from gradtx._stages.moments import heavy_ball, scale_by_momentum, scale_by_rms
from gradtx._stages.scaling import add_decayed_weights, scale_by_learning_rate, sign


@transformation
def sgd(
    learning_rate: NonNegative,
    momentum: Fraction | None = None,
    nesterov: Flag = False,
    *,
    storage: Storage = "float32",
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
    return [*heavy_ball(momentum, nesterov, storage), scale_by_learning_rate(learning_rate)]


@transformation
def sgd_momentum(
    learning_rate: NonNegative,
    decay: Fraction = 0.9,
    *,
    nesterov: Flag = False,
    storage: Storage = "float32",
) -> list[Any]:
    """Gradient descent on the averaged gradient: V ← βV + (1-β)g, θ ← θ - αV.

    Args:
        learning_rate: α.
        decay: β.
        nesterov: Whether to look one step ahead.
    """
    return [
        scale_by_momentum(decay, nesterov=nesterov, storage=storage),
        scale_by_learning_rate(learning_rate),
    ]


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
    *,
    storage: Storage = "float32",
) -> list[Any]:
    """RMSProp: S ← βS + (1-β)g², θ ← θ - αg/(√S + ε).

    `rmsprop(α, decay=0.9, eps_in_sqrt=True)` is Optax's default. `scale_by_rms` describes the
    settings of S; `momentum` and `nesterov` add a heavy ball over the steps, as in `sgd`.
    """
    return [
        scale_by_rms(
            decay,
            eps,
            initial_scale,
            eps_in_sqrt,
            bias_correction,
            centered=centered,
            storage=storage,
        ),
        scale_by_learning_rate(learning_rate),
        *heavy_ball(momentum, nesterov, storage),
    ]


@transformation
def adagrad(
    learning_rate: NonNegative,
    initial_accumulator_value: NonNegative = 0.1,
    eps: NonNegative = 1e-7,
    *,
    storage: Storage = "float32",
) -> list[Any]:
    """AdaGrad: S ← S + g², θ ← θ - αg/√(S + ε). S starts at `initial_accumulator_value`."""
    return [
        variants.scale_by_total(initial_accumulator_value, eps, storage),
        scale_by_learning_rate(learning_rate),
    ]


@transformation
def adadelta(
    learning_rate: NonNegative = 1.0,
    rho: Fraction = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Mask = None,
    *,
    storage: Storage = "float32",
) -> list[Any]:
    """AdaDelta: RMSProp, times the root mean square of its own past steps.

    Args:
        rho: The decay of both averages.
        eps: Added under both roots. It sets the size of the first steps.
        weight_decay: L2 decay, added to the gradient, on the leaves in `weight_decay_mask`.
    """
    return [
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_rms(rho, eps, eps_in_sqrt=True, storage=storage),
        variants.scale_by_past_steps(rho, eps, storage),
        scale_by_learning_rate(learning_rate),
    ]


@transformation
def sign_sgd(learning_rate: NonNegative) -> list[Any]:
    """Steps of one size: θ ← θ - α sign(g)."""
    return [sign(), scale_by_learning_rate(learning_rate)]


@transformation
def lion(
    learning_rate: NonNegative,
    b1: Fraction = 0.9,
    b2: PositiveFraction = 0.99,
    *,
    weight_decay: NonNegative = 1e-3,
    mask: Mask = None,
    storage: Storage = "float32",
) -> list[Any]:
    """Lion: θ ← θ - α(sign(β₁V + (1-β₁)g) + λθ), then V ← β₂V + (1-β₂)g.

    It keeps half of Adam's state, and wants a learning rate 3 to 10 times smaller.
    """
    return [
        variants.blended_momentum(b1, b2, storage),
        sign(),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]
