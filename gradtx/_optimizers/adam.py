"""Adam and its relatives."""

from typing import Any

from gradtx._core.transformation import transformation
from gradtx._inputs.checks import Flag, Fraction, NonNegative, Storage
from gradtx._inputs.masks import Mask
from gradtx._stages import variants
from gradtx._stages.moments import scale_by_momentum, scale_by_rms
from gradtx._stages.scaling import add_decayed_weights, scale_by_learning_rate


@transformation
def adam(
    learning_rate: NonNegative,
    b1: Fraction = 0.9,
    b2: Fraction = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    *,
    bias_correction: Flag = True,
    nesterov: Flag = False,
    storage: Storage = "float32",
) -> list[Any]:
    """Adam: momentum divided by the root mean square of the gradient, θ ← θ - αV/(√S + ε).

    Args:
        learning_rate: α.
        b1: The decay of V, the average of g.
        b2: The decay of S, the average of g².
        eps: ε.
        eps_root: Added to S under the root. Meta-gradients are finite without it.
        bias_correction: Whether to divide V and S by 1 - βᵗ, which undoes their start at zero.
        nesterov: Whether V looks one step ahead.
        storage: How V and S are kept between steps: "float32", "bfloat16" or "int8".

    Example:
        >>> tx = gradtx.adam(0.1)
        >>> params = jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([1e-3, -1e3]), tx.init(params), params)
        >>> updates.round(3)
        Array([-0.1,  0.1], dtype=float32)
    """
    return [
        scale_by_momentum(b1, bias_correction, nesterov=nesterov, storage=storage),
        scale_by_rms(b2, eps, eps_root=eps_root, bias_correction=bias_correction, storage=storage),
        scale_by_learning_rate(learning_rate),
    ]


@transformation
def adamw(
    learning_rate: NonNegative,
    b1: Fraction = 0.9,
    b2: Fraction = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    *,
    weight_decay: NonNegative = 1e-4,
    mask: Mask = None,
    nesterov: Flag = False,
    storage: Storage = "float32",
) -> list[Any]:
    """`adam` with decoupled weight decay: θ ← θ - α(V/(√S + ε) + λθ).

    Args:
        weight_decay: λ.
        mask: The leaves to decay: a boolean tree, a function of the params, or path globs.

    Example:
        >>> tx = gradtx.adamw(3e-4, weight_decay=0.1, mask="*/kernel")
    """
    return [
        scale_by_momentum(b1, bias_correction=True, nesterov=nesterov, storage=storage),
        scale_by_rms(b2, eps, eps_root=eps_root, bias_correction=True, storage=storage),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]


@transformation
def nadam(
    learning_rate: NonNegative,
    b1: Fraction = 0.9,
    b2: Fraction = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    *,
    nesterov: Flag = True,
    storage: Storage = "float32",
) -> list[Any]:
    """`adam` with Nesterov momentum."""
    return [adam(learning_rate, b1, b2, eps, eps_root, nesterov=nesterov, storage=storage)]


@transformation
def amsgrad(
    learning_rate: NonNegative,
    b1: Fraction = 0.9,
    b2: Fraction = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    *,
    bias_correction_mu: Flag = True,
    bias_correction_nu: Flag = True,
    storage: Storage = "float32",
) -> list[Any]:
    """`adam` that divides by the largest S so far, so that no entry's rate ever rises."""
    return [
        scale_by_momentum(b1, bias_correction_mu, storage=storage),
        variants.scale_by_peak_rms(b2, bias_correction_nu, eps, eps_root, storage),
        scale_by_learning_rate(learning_rate),
    ]


@transformation
def adamax(
    learning_rate: NonNegative,
    b1: Fraction = 0.9,
    b2: Fraction = 0.999,
    eps: NonNegative = 1e-8,
    *,
    storage: Storage = "float32",
) -> list[Any]:
    """`adam` that divides by a fading maximum, U ← max(β₂U, |g| + ε), in place of √S."""
    return [
        scale_by_momentum(b1, bias_correction=True, storage=storage),
        variants.scale_by_max(b2, eps, storage),
        scale_by_learning_rate(learning_rate),
    ]


@transformation
def radam(
    learning_rate: NonNegative,
    b1: Fraction = 0.9,
    b2: Fraction = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    threshold: NonNegative = 5.0,
    *,
    nesterov: Flag = False,
    storage: Storage = "float32",
) -> list[Any]:
    """Rectified `adam`, which damps its steps while S rests on few gradients.

    Until S has `threshold` degrees of freedom, it takes plain momentum steps.
    """
    return [
        scale_by_momentum(b1, bias_correction=True, nesterov=nesterov, storage=storage),
        variants.scale_by_rectified_rms(b2, eps, eps_root, threshold, storage),
        scale_by_learning_rate(learning_rate),
    ]


@transformation
def adabelief(
    learning_rate: NonNegative,
    b1: Fraction = 0.9,
    b2: Fraction = 0.999,
    eps: NonNegative = 1e-16,
    eps_root: NonNegative = 1e-16,
    weight_decay: NonNegative | None = None,
    weight_decay_mask: Mask = None,
    *,
    nesterov: Flag = False,
    storage: Storage = "float32",
) -> list[Any]:
    """`adam` in which S averages (g - V)², so that steps are long where g is as expected."""
    return [
        scale_by_momentum(b1, bias_correction=True, nesterov=nesterov, storage=storage),
        variants.scale_by_belief(b2, eps, eps_root, storage),
        *([] if weight_decay is None else [add_decayed_weights(weight_decay, weight_decay_mask)]),
        scale_by_learning_rate(learning_rate),
    ]


@transformation
def ademamix(
    learning_rate: NonNegative,
    b1: Fraction = 0.9,
    b2: Fraction = 0.999,
    b3: Fraction = 0.9999,
    alpha: NonNegative = 5.0,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    *,
    weight_decay: NonNegative = 0.0,
    mask: Mask = None,
    storage: Storage = "float32",
) -> list[Any]:
    """`adamw` that adds `alpha` times a second, slow average of g, with decay `b3`, to V.

    Long runs warm both up: pass schedules.
    """
    return [
        scale_by_momentum(b1, bias_correction=True, storage=storage),
        variants.add_slow_momentum(b3, alpha, storage),
        scale_by_rms(b2, eps, eps_root=eps_root, bias_correction=True, storage=storage),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]
