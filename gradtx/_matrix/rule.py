"""Rules that are told each leaf's matrix axes, and the split between matrices and the rest."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import optax
from jax import Array

from gradtx._core.plan import Plan
from gradtx._core.rule import Rule, make_rule
from gradtx._core.stage import Stage
from gradtx._core.transformation import stages_of, transformation
from gradtx._inputs.masks import Selection
from gradtx._lift.slots import Slot
from gradtx._matrix.axes import MatrixAxes, matrix_shape
from gradtx._matrix.layers import UNSETTLED
from gradtx._matrix.routing import Router, Routing, unsettled


@dataclasses.dataclass(frozen=True)
class MatrixSlot:
    """Declares state by `first(param, axes, *settings)`."""

    first: Callable[..., Array]
    settings: tuple[Any, ...] = ()
    axes: MatrixAxes | None = None

    def __call__(self, param: Array) -> Array:
        return self.first(param, self.axes, *self.settings)


class MatrixRule(Rule):
    """Acts on the hidden matrices alone, and passes `axes` to its function."""

    router: Router
    heavy: bool = True

    def variants(self, plan: Plan, members: list[int]) -> list[tuple[Rule, list[int]]]:
        routes, groups = self.router.axes(plan.leaves), collections.defaultdict(list)
        for i in members:
            if routes[i] == UNSETTLED:
                raise unsettled(plan.leaves.paths[i], plan.leaves.arrays[i].shape)
            if routes[i]:
                groups[routes[i]].append(i)

        def variant(axes: MatrixAxes | None) -> Rule:
            slots = tuple(
                (
                    name,
                    dataclasses.replace(slot, axes=axes) if isinstance(slot, MatrixSlot) else slot,
                )
                for name, slot in self.slots
            )
            return dataclasses.replace(self, options=(*self.options, ("axes", axes)), slots=slots)

        return [(variant(axes), group) for axes, group in groups.items()]

    def summary(self, plan: Plan, leaf: int) -> str:
        if not (axes := self.router.axes(plan.leaves)[leaf]):
            return ""
        *stack, fan_in, fan_out = matrix_shape(plan.leaves.arrays[leaf].shape, axes)
        copies = "".join(f"{n} of " for n in stack)
        return f"{super().summary(plan, leaf)} {copies}{fan_in}→{fan_out}"


def matrix_rule(
    function: Callable[..., Array],
    routing: Routing,
    settings: dict[str, Any],
    state: Mapping[str, Slot] | None = None,
    **fields: Any,
) -> Rule:
    return make_rule(
        function, settings, state, kind=MatrixRule, router=Router.of(routing), **fields
    )


@transformation
def route_matrices(
    matrices: optax.GradientTransformation,
    others: optax.GradientTransformation,
    routing: Routing = None,
) -> list[Stage]:
    """Gives hidden weight matrices one transformation, and all other leaves another.

    The others are embeddings, output heads, biases and gains, stacked or not. Convolutions, Flax's
    attention kernels and stacks of layers are matrices. `describe` shows how a model is read.

    Args:
        matrices: For hidden matrices. The matrix stages in it follow `routing` too.
        others: For the rest.
        routing: Overrides: a dict from path globs to "adamw" (the rest), "matrix" (the last two
            axes), "conv" or a `MatrixAxes`. The first match counts.
    """
    router = Router.of(routing)

    def routed(stage: Stage) -> Stage:
        stage = dataclasses.replace(stage, inner=tuple(map(routed, stage.inner)))
        follows = isinstance(stage, MatrixRule) and not stage.router.globs
        return dataclasses.replace(stage, router=router) if follows else stage  # type: ignore[call-arg]

    return [
        *(routed(stage).restricted((Selection(router),)) for stage in stages_of(matrices)),
        *(stage.restricted((Selection(router, False),)) for stage in stages_of(others)),
    ]
