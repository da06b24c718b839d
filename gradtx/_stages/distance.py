"""Prodigy's estimate of the distance to the solution."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx._compute.arithmetic import divide, sqrt
from gradtx._compute.batching import map_shared
from gradtx._compute.norms import leaf_sums
from gradtx._compute.sharding import require_whole
from gradtx._core.decay import Decay
from gradtx._core.flow import Flow
from gradtx._core.plan import Plan
from gradtx._core.rule import Rule, make_rule
from gradtx._core.stage import Stage, value_at
from gradtx._core.transformation import Transformation, stages_of
from gradtx._inputs.leaves import unbox
from gradtx._lift.kernel import Leaf, missing_params
from gradtx._lift.slots import Moment, State
from gradtx._precision.compensation import exact_weight
from gradtx._precision.rounding import widen


def _sum_gradients(leaf: Leaf, state: State, decay: Array, gain: Array) -> Array:
    require_whole(leaf.direction)
    state.total = decay * state.total + gain * leaf.direction
    return leaf.direction


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _evidence(leaves: list[tuple[Any, ...]], computed: bool) -> tuple[Any, Any]:
    """How far the gradient points back to the origin, and the L1 norm of the summed gradients.

    A plain sum needs no scratch at all, unless it must first write out a `computed` gradient.
    """

    def sums(
        gradient: Array, total: Array, origin: Array, weight: Array, kept: Array | None
    ) -> tuple[Array, Array]:
        back = origin - (weight if kept is None else exact_weight(weight, kept))
        terms = jnp.real(jnp.conj(widen(gradient)) * back), jnp.abs(total)
        plain = not computed and gradient.dtype == weight.dtype == total.dtype
        along, spread = leaf_sums(terms, fold=1) if plain else leaf_sums(terms)
        return along.astype(float), spread.astype(float)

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
        computed = flow.has_waiting_rules()
        gradients = flow.directions(members)
        before = dict(flow.signals)
        new = self.update_with(flow, state, {"decay": b3, "gain": gain}, {})
        flow.flush()
        flow.set_signals(before)  # The directions did not change, so the copies can go.
        leaves = flow.plan.leaves
        trees = (
            new["total"],
            new["origin"],
            flow.exact if members and flow.exact is not None else leaves.tree({}),
        )
        total, origin, kept = ([*map(unbox, leaves.split(tree, "the state"))] for tree in trees)
        along, spread = _evidence(
            [
                (g, total[i], origin[i], leaves.arrays[i], kept[i])
                for i, g in zip(members, gradients, strict=True)
            ],
            computed,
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
        new.update(flow.commit_entries(scalars, state))
        return new


def scale_by_distance(adamw: Transformation, settings: dict[str, Any]) -> Stage:
    """`adamw` is a momentum stage, an RMS stage and any others, all without bias correction."""
    state = {"total": Moment(), "origin": Moment(initial="param")}
    return make_rule(
        _sum_gradients, settings, state, kind=Prodigy, name="prodigy", inner=stages_of(adamw)
    )
