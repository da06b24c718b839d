"""Adam and its relatives."""

from typing import Any

from gradtx._core.checks import Flag, Fraction, NonNegative
from gradtx._core.masks import Mask
from gradtx._core.transformation import transformation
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

    Example:
        >>> tx = gradtx.adam(0.1)
        >>> params = jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([1e-3, -1e3]), tx.init(params), params)
        >>> updates.round(3)
        Array([-0.1,  0.1], dtype=float32)
    """
    return [
        scale_by_momentum(b1, bias_correction, nesterov=nesterov),
        scale_by_rms(b2, eps, eps_root=eps_root, bias_correction=bias_correction),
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
) -> list[Any]:
    """`adam` with decoupled weight decay: θ ← θ - α(V/(√S + ε) + λθ).

    Args:
        weight_decay: λ.
        mask: The leaves to decay: a boolean tree, a function of the params, or path globs.

    Example:
        >>> tx = gradtx.adamw(3e-4, weight_decay=0.1, mask="*/kernel")
    """
    return [
        scale_by_momentum(b1, bias_correction=True, nesterov=nesterov),
        scale_by_rms(b2, eps, eps_root=eps_root, bias_correction=True),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]
