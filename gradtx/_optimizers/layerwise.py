"""Optimizers that size each leaf's step by the size of its weights."""

from typing import Any

from gradtx._compute.sharding import AxisName
from gradtx._core.transformation import declare, transformation
from gradtx._inputs.checks import Count, Flag, Fraction, NonNegative, Storage
from gradtx._inputs.masks import Mask
from gradtx._stages.factored import scale_by_factored_rms
from gradtx._stages.layerwise import clip_by_leaf_rms, scale_by_trust_ratio, scale_by_weight_rms
from gradtx._stages.moments import heavy_ball, scale_by_momentum, scale_by_rms
from gradtx._stages.scaling import add_decayed_weights, scale, scale_by_learning_rate


@transformation
def lamb(
    learning_rate: NonNegative,
    b1: Fraction = 0.9,
    b2: Fraction = 0.999,
    eps: NonNegative = 1e-6,
    eps_root: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
    mask: Mask = None,
    *,
    storage: Storage = "float32",
    axis_name: AxisName = None,
) -> list[Any]:
    """LAMB: `adamw` with each leaf's step scaled to α times the norm of its weights.

    Inside `shard_map` or `pmap`, `axis_name` gives the axes over which the leaves are split.
    """
    return [
        scale_by_momentum(b1, bias_correction=True, storage=storage),
        scale_by_rms(b2, eps, eps_root=eps_root, bias_correction=True, storage=storage),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(axis_name),
        scale_by_learning_rate(learning_rate),
    ]


@transformation
def lars(
    learning_rate: NonNegative,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Mask = True,
    trust_coefficient: NonNegative = 0.001,
    eps: NonNegative = 0.0,
    trust_ratio_mask: Mask = True,
    momentum: Fraction = 0.9,
    nesterov: Flag = False,
    *,
    storage: Storage = "float32",
    axis_name: AxisName = None,
) -> list[Any]:
    """LARS: heavy-ball `sgd` with each leaf's gradient scaled to the norm of its weights.

    Args:
        trust_coefficient: The norm of the scaled gradient over that of the weights.
        eps: Added to the norm of the gradient.
        trust_ratio_mask: The leaves to scale. The others keep their gradient.
        axis_name: Inside `shard_map` or `pmap`, the axes over which the leaves are split.
    """
    return [
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_trust_ratio(axis_name, trust_coefficient, eps, trust_ratio_mask),
        scale_by_learning_rate(learning_rate),
        *heavy_ball(momentum, nesterov, storage),
    ]


@transformation
def adafactor(
    learning_rate: NonNegative | None = None,
    min_dim_size_to_factor: Count = 128,
    decay_rate: NonNegative = 0.8,
    decay_offset: NonNegative = 0,
    multiply_by_parameter_scale: Flag = True,
    clipping_threshold: NonNegative | None = 1.0,
    momentum: Fraction | None = None,
    *,
    weight_decay_rate: NonNegative | None = None,
    eps: NonNegative = 1e-30,
    factored: Flag = True,
    weight_decay_mask: Mask = None,
    storage: Storage = "float32",
) -> list[Any]:
    """Adafactor: RMSProp that keeps only the row and column means of a matrix's g².

    Args:
        learning_rate: α. `None` means 1.
        min_dim_size_to_factor: A leaf is factored if two of its axes are at least this long.
        decay_rate: The decay of the averages at step t is 1 - t^-decay_rate.
        decay_offset: The step from which t counts.
        multiply_by_parameter_scale: Whether to multiply each leaf's step by the RMS of its weights.
        clipping_threshold: The largest RMS of a leaf's direction.
        momentum: If given, the decay of an average over the steps.
        weight_decay_rate: The share of the weights to remove at each step, whatever α is.
        eps: Added to g².
        factored: Whether to factor any leaf.
    """
    min_size = min_dim_size_to_factor if factored else None
    parts: list[Any] = [scale_by_factored_rms(decay_rate, decay_offset, eps, min_size, storage)]
    if clipping_threshold is not None:
        parts.append(clip_by_leaf_rms(clipping_threshold))
    parts.append(
        scale_by_learning_rate(1 if learning_rate is None else learning_rate, flip_sign=False)
    )
    if multiply_by_parameter_scale:
        parts.append(scale_by_weight_rms())
    if momentum is not None:
        parts.append(scale_by_momentum(momentum, storage=storage))
    if weight_decay_rate is not None:
        parts.append(add_decayed_weights(weight_decay_rate, weight_decay_mask))
    return [*parts, declare(scale(-1), "step")]
