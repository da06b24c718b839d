"""Optimizers that precondition hidden weight matrices, and give every other leaf AdamW."""

from typing import Any

from gradtx._core.transformation import Transformation, chain, transformation
from gradtx._inputs.checks import Count, Flag, Fraction, Interval, NonNegative, Storage
from gradtx._inputs.masks import Mask
from gradtx._matrix.kronecker import limit_size, scale_by_shampoo, scale_by_soap
from gradtx._matrix.muon import Coefficients, Scaling, orthogonalize, scale_by_neuron_rms
from gradtx._routing.routing import Routing
from gradtx._stages.moments import scale_by_momentum, scale_by_rms
from gradtx._stages.scaling import add_decayed_weights, scale_by_learning_rate
from gradtx._wrappers.selection import route_matrices


def _adam(b1: Any, b2: Any, eps: Any, nesterov: bool, storage: Storage) -> Transformation:
    return chain(
        scale_by_momentum(b1, bias_correction=True, nesterov=nesterov, storage=storage),
        scale_by_rms(b2, eps, bias_correction=True, storage=storage),
    )


@transformation
def muon(
    learning_rate: NonNegative,
    ns_coeffs: Coefficients = "polar_express_9",
    ns_steps: Count | None = None,
    beta: Fraction = 0.9,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Mask = None,
    *,
    nesterov: Flag = True,
    scaling: Scaling = "adamw",
    normuon: Flag = False,
    adam_b1: Fraction = 0.9,
    adam_b2: Fraction = 0.95,
    adam_learning_rate: NonNegative | None = None,
    routing: Routing = None,
    storage: Storage = "float32",
) -> list[Any]:
    """Muon: hidden matrices step along the polar factor of their momentum.

    Args:
        learning_rate: On AdamW's scale, unless `scaling` is changed.
        ns_coeffs: With `ns_steps` and `scaling`, as in `orthogonalize`.
        beta: The decay of the matrices' momentum.
        eps: With `adam_b1` and `adam_b2`, the settings of AdamW on the other leaves.
        weight_decay: Decoupled decay, on all leaves or on those in `weight_decay_mask`.
        nesterov: Whether momentum looks one step ahead.
        normuon: Whether to even out the steps of the output neurons.
        adam_learning_rate: For the other leaves, if theirs should differ.
        routing: As in `route_matrices`.

    Example:
        >>> tx = gradtx.muon(0.01, routing={"router/kernel": "adamw"})
    """
    matrices = chain(
        scale_by_momentum(beta, nesterov=nesterov, storage=storage),
        orthogonalize(ns_coeffs, ns_steps, scaling),
        *([scale_by_neuron_rms()] if normuon else []),
    )
    rate = scale_by_learning_rate(learning_rate)
    if adam_learning_rate is not None:
        rate = route_matrices(rate, scale_by_learning_rate(adam_learning_rate), routing)
    return [
        route_matrices(matrices, _adam(adam_b1, adam_b2, eps, nesterov, storage), routing),
        add_decayed_weights(weight_decay, weight_decay_mask),
        rate,
    ]


@transformation
def soap(
    learning_rate: NonNegative,
    b1: Fraction = 0.9,
    b2: Fraction = 0.95,
    eps: NonNegative = 1e-8,
    *,
    weight_decay: NonNegative = 0.0,
    mask: Mask = None,
    nesterov: Flag = True,
    refresh_every: Interval = 10,
    block_size: Count = 512,
    routing: Routing = None,
    storage: Storage = "float32",
) -> list[Any]:
    """SOAP: AdamW, run for hidden matrices in the eigenvectors of their gradient statistics.

    The learning rate is on AdamW's scale. `scale_by_soap` and `adamw` describe the arguments.
    """
    matrices = scale_by_soap(
        b1,
        b2,
        eps,
        nesterov=nesterov,
        refresh_every=refresh_every,
        block_size=block_size,
        storage=storage,
    )
    return [
        route_matrices(matrices, _adam(b1, b2, eps, nesterov, storage), routing),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]


@transformation
def shampoo(
    learning_rate: NonNegative,
    b1: Fraction = 0.9,
    b2: Fraction = 0.95,
    eps: NonNegative = 1e-8,
    *,
    weight_decay: NonNegative = 0.0,
    mask: Mask = None,
    refresh_every: Interval = 10,
    block_size: Count = 512,
    routing: Routing = None,
    storage: Storage = "float32",
) -> list[Any]:
    """Shampoo: hidden matrices step along their whitened momentum, as far as AdamW would.

    The learning rate is on AdamW's scale. `scale_by_soap` and `adamw` describe the arguments.
    """
    return [
        limit_size(routing),
        _adam(b1, b2, eps, False, storage),
        scale_by_shampoo(b2, refresh_every=refresh_every, block_size=block_size, routing=routing),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    ]
