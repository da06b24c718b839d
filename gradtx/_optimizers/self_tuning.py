"""Optimizers that do without a tuned learning rate, or without a schedule for it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx._core.batching import map_shared
from gradtx._core.checks import Flag, Fraction, InputError, NonNegative, Positive, Storage, check_as
from gradtx._core.decay import Decay
from gradtx._core.flow import Flow
from gradtx._core.leaves import unbox
from gradtx._core.lifting import Leaf, missing_params
from gradtx._core.masks import Mask
from gradtx._core.norms import divide, require_whole, sqrt
from gradtx._core.plan import Plan
from gradtx._core.rule import Rule, make_rule
from gradtx._core.slots import Moment, State
from gradtx._core.stage import Stage, tick, value_at
from gradtx._core.transformation import chain, stages_of, transformation
from gradtx._precision.compensation import exact_weight
from gradtx._precision.rounding import widen
from gradtx._stages.moments import scale_by_momentum, scale_by_rms
from gradtx._stages.scaling import add_decayed_weights, scale_by_learning_rate
from gradtx.schedules import Length, warmup_constant_schedule


def _schedule_free(leaf: Leaf, state: State, b1: Array, share: Array, keep: Array) -> Array:
    """With the iterate z, its average x and the params y = b1·x + (1-b1)·z, `lead` holds z - x.

    It is stored before the average takes its `share`; `keep` is what the last step left.
    """
    state.lead = keep * state.lead + leaf.direction_again()
    return b1 * share * state.lead + (1 - b1) * leaf.direction


class ScheduleFree(Rule):
    def init(self, plan: Plan) -> Any:
        scalars = ("top_rate", "total", "keep", "eval_gain")
        return super().init(plan) | {name: jnp.zeros((), float) for name in scalars}

    def update(self, flow: Flow, state: Any) -> Any:
        b1, rate = self.number("b1", flow), value_at(self.numbers["rate"], tick(flow.count))
        top_rate = jnp.maximum(state["top_rate"], rate)
        weight = jnp.where(
            top_rate > 0, jnp.where(top_rate > 0, top_rate, 1) ** self.number("power", flow), 0
        )
        share = divide(weight, state["total"] + weight)
        numbers = {"b1": b1, "share": share, "keep": state["keep"]}
        scalars = {
            "top_rate": top_rate,
            "total": state["total"] + weight,
            "keep": 1 - share,
            "eval_gain": (b1 - 1) * (1 - share),
        }
        return self.update_with(flow, state, numbers, scalars)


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
    lead = "float32" if storage == "float32" else "bfloat16"  # It sums steps: int8 is too coarse.
    settings = {"b1": b1, "rate": learning_rate, "power": weight_lr_power}
    return [
        scale_by_rms(b2, eps, bias_correction=True, storage=storage),
        add_decayed_weights(weight_decay),
        scale_by_learning_rate(learning_rate),
        make_rule(_schedule_free, settings, {"lead": Moment()}, kind=ScheduleFree, storage=lead),
    ]


def _sum_gradients(leaf: Leaf, state: State, decay: Array, gain: Array) -> Array:
    require_whole(leaf.direction)
    state.total = decay * state.total + gain * leaf.direction
    return leaf.direction


@functools.partial(jax.jit, inline=True)
def _evidence(leaves: list[tuple[Any, ...]]) -> tuple[Any, Any]:
    """How far the gradient points back to the origin, and the L1 norm of the summed gradients."""

    def sums(
        gradient: Array, total: Array, origin: Array, weight: Array, kept: Array | None
    ) -> tuple[Array, Array]:
        back = origin - (weight if kept is None else exact_weight(weight, kept))
        along = jnp.real(jnp.conj(gradient) * back).sum()
        return along.astype(float), jnp.abs(total).sum().astype(float)

    pairs = map_shared(sums, leaves, (leaf[0].shape for leaf in leaves))
    return sum(pair[0] for pair in pairs), sum((pair[1] for pair in pairs), jnp.zeros(()))


class Prodigy(Rule):
    """Runs `inner`, which is AdamW, on gradients and steps scaled by the estimated distance."""

    def init(self, plan: Plan) -> Any:
        first = jnp.asarray(value_at(self.numbers["first"], jnp.int32(0)), float)
        scalars = {name: jnp.zeros((), float) for name in ("numerator", "b1_weight", "b2_weight")}
        return super().init(plan) | scalars | {"distance": first, "inner": plan.init(self.inner)}

    def update(self, flow: Flow, state: Any) -> Any:
        n = {name: self.number(name, flow) for name in self.numbers}
        b1, b2 = (Decay(n[b], True).at(0).advance(state[f"{b}_weight"]) for b in ("b1", "b2"))
        distance, members = state["distance"], flow.select(self)
        size = distance * sqrt(b2.weight) * b1.gain
        growth = distance / n["first"]
        b3 = n["b3"] if "b3" in n else n["b2"] ** 0.5
        gain = growth * (distance if self.option("safeguard_warmup") else size * n["rate"])

        if not flow.has_params:
            raise missing_params("prodigy")
        gradients = flow.directions(members)
        before = dict(flow.signals)
        new = self.update_with(flow, state, {"decay": b3, "gain": gain}, {})
        flow.flush()
        flow.signals = before  # The directions did not change, so the copies can go.
        leaves = flow.plan.leaves
        trees = (
            new["total"],
            new["origin"],
            flow.exact if members and flow.exact is not None else leaves.tree({}),
        )
        total, origin, kept = ([*map(unbox, leaves.split(tree, "the state"))] for tree in trees)
        along, spread = _evidence(
            [
                (widen(g), total[i], origin[i], leaves.arrays[i], kept[i])
                for i, g in zip(members, gradients, strict=True)
            ]
        )
        numerator = b3 * state["numerator"] + growth * size * n["rate"] * along
        estimate = jnp.maximum(distance, n["coefficient"] * divide(numerator, spread))

        momentum, rms, *rest = self.inner
        rms = dataclasses.replace(rms, numbers=rms.numbers | {"eps": estimate * n["eps"]})
        flow.multiply(members, distance)
        new["inner"] = flow.run((momentum, rms, *rest), state["inner"])
        flow.multiply(members, size)
        scalars = {
            "distance": estimate,
            "numerator": numerator,
            "b1_weight": b1.weight,
            "b2_weight": b2.weight,
        }
        new.update(flow.commit(scalars, {name: state[name] for name in scalars}))
        return new

    __repr__ = Stage.__repr__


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
    adamw = chain(
        scale_by_momentum(b1, storage=storage),
        scale_by_rms(b2, 0, storage=storage),
        add_decayed_weights(weight_decay, weight_decay_mask),
    )
    settings = {"rate": learning_rate, "b1": b1, "b2": b2, "b3": beta3, "eps": eps}
    settings |= {
        "first": estim_lr0,
        "coefficient": estim_lr_coef,
        "safeguard_warmup": safeguard_warmup,
    }
    state = {"total": Moment(), "origin": Moment(initial="param")}
    estimator = make_rule(
        _sum_gradients, settings, state, kind=Prodigy, name="prodigy", inner=stages_of(adamw)
    )
    return [estimator, scale_by_learning_rate(learning_rate)]
