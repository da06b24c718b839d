"""Optimizers that do without a tuned learning rate, or without a schedule for it."""

from typing import Any

from gradtx._core.transformation import transformation
from gradtx._inputs.checks import (
    Flag,
    Fraction,
    InputError,
    Length,
    NonNegative,
    Positive,
    Storage,
    check_as,
)
from gradtx._inputs.masks import Mask
from gradtx._stages.distance import scale_by_distance
from gradtx._stages.moments import scale_by_rms
from gradtx._stages.scaling import add_decayed_weights, scale_by_learning_rate
from gradtx._stages.schedule_free import schedule_free
from gradtx.schedules import warmup_constant_schedule


@transformation
def schedule_free_adamw(
    learning_rate: NonNegative = 0.0025,
    warmup_steps: Length | None = None,
    b1: Fraction = 0.9,
    b2: Fraction = 0.999,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    weight_lr_power: NonNegative = 2.0,
    *,
    storage: Storage = "float32",
) -> list[Any]:
    """Schedule-free AdamW, which averages its iterates in place of decaying the learning rate.

    Train on the params as usual, but evaluate and ship `eval_params(state, params)`.

    Args:
        warmup_steps: If given, the learning rate rises from 0 over this many steps.
        b1: Where gradients are taken, between the last iterate (0) and the average (1).
        weight_lr_power: Iterates count in the average by the learning rate to this power.
    """
    if warmup_steps is not None:
        if callable(learning_rate):
            raise InputError("pass warmup_steps or a schedule, not both.")
        learning_rate = warmup_constant_schedule(0, learning_rate, warmup_steps)
    return [
        scale_by_rms(b2, eps, bias_correction=True, storage=storage),
        add_decayed_weights(weight_decay),
        scale_by_learning_rate(learning_rate),
        schedule_free(b1, learning_rate, weight_lr_power, storage),
    ]


@transformation
def prodigy(
    learning_rate: NonNegative = 1.0,
    betas: tuple[Any, Any] = (0.9, 0.999),
    beta3: Fraction | None = None,
    eps: NonNegative = 1e-8,
    estim_lr0: Positive = 1e-6,
    estim_lr_coef: NonNegative = 1.0,
    weight_decay: NonNegative = 0.0,
    safeguard_warmup: Flag = False,
    weight_decay_mask: Mask = None,
    *,
    storage: Storage = "float32",
) -> list[Any]:
    """Prodigy: AdamW that finds its own step size by estimating the distance to the solution.

    Args:
        learning_rate: A factor on the estimate. Leave it at 1, or decay it from 1.
        betas: Adam's two decays.
        beta3: The decay of the evidence behind the estimate. The default is √β₂.
        estim_lr0: The first estimate. It only grows.
        estim_lr_coef: A factor on each new estimate.
        safeguard_warmup: Whether to keep a warm-up from inflating the estimate.
        storage: The format of Adam's moments. The two arrays behind the estimate stay float32.
    """
    b1, b2 = (check_as(Fraction, "betas", beta) for beta in betas)
    distance = scale_by_distance(
        b1,
        b2,
        weight_decay,
        weight_decay_mask,
        storage,
        rate=learning_rate,
        b3=beta3,
        eps=eps,
        first=estim_lr0,
        coefficient=estim_lr_coef,
        safeguard_warmup=safeguard_warmup,
    )
    return [distance, scale_by_learning_rate(learning_rate)]
