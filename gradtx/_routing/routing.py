"""Which leaves take the matrix rule: the hidden layers, unless the user's globs say otherwise."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

from gradtx._inputs.checks import InputError
from gradtx._inputs.leaves import Leaves, TreeDef, paths_of
from gradtx._inputs.masks import first_match
from gradtx._routing.axes import MatrixAxes, fits
from gradtx._routing.heads import output_heads
from gradtx._routing.layers import Model, Shape, Weight, fans_of, owners, plain_axes

Routing: TypeAlias = Mapping[str, str | MatrixAxes] | None
"""Path globs, each with "adamw", "matrix", "conv" or a `MatrixAxes`. The first match counts."""


def _chosen(weight: Weight, choice: Any) -> MatrixAxes | None:
    if choice == "adamw":
        return None
    rank = len(weight.shape)
    axes = (
        choice
        if isinstance(choice, MatrixAxes)
        else plain_axes(weight, 0 if choice == "conv" else max(rank - 2, 0))
    )
    if not fits(axes, rank):
        raise InputError(
            f"routing gives {choice!r} to {weight.path!r}, which has shape {weight.shape}. Name "
            "two or more different axes that it has, or narrow the glob."
        )
    return axes


@functools.lru_cache(maxsize=32)
def _route(
    treedef: TreeDef, shapes: tuple[Shape | None, ...], globs: Any
) -> tuple[MatrixAxes | None, ...]:
    paths = paths_of(treedef)
    leaves = [
        None if shape is None else Weight(path, shape, owner)
        for path, shape, owner in zip(paths, shapes, owners(treedef), strict=True)
    ]
    model = Model(weights := [weight for weight in leaves if weight])
    found = {weight: model.axes(weight) for weight in weights}
    vectors = [w for w, fan in fans_of(found).items() if min(fan[-2:]) <= 1 or 0 in fan]
    found.update(dict.fromkeys([*vectors, *output_heads(model, found)]))
    choices = first_match(globs, paths)
    return tuple(
        weight and (found[weight] if choice is None else _chosen(weight, choice))
        for weight, choice in zip(leaves, choices, strict=True)
    )


@dataclasses.dataclass(frozen=True)
class Router:
    """Labels each leaf with whether it takes the matrix rule."""

    globs: tuple[tuple[str, str | MatrixAxes], ...] = ()

    @classmethod
    def of(cls, routing: Routing) -> "Router":
        def valid(glob: Any, choice: Any) -> bool:
            known = isinstance(choice, MatrixAxes) or choice in ("adamw", "matrix", "conv")
            return isinstance(glob, str) and known

        routing = {} if routing is None else routing
        if not isinstance(routing, Mapping) or not all(valid(*item) for item in routing.items()):
            raise InputError(
                "routing must be a dict from path globs to 'adamw', 'matrix', 'conv' or a "
                f"MatrixAxes, but is {routing!r}."
            )
        return cls(tuple(routing.items()))

    def axes(self, leaves: Leaves) -> tuple[MatrixAxes | None, ...]:
        """The axes of each hidden matrix, `UNSETTLED` if they are unclear, else `None`."""
        return _route(
            leaves.treedef, tuple(x if x is None else x.shape for x in leaves.arrays), self.globs
        )

    def evaluate(self, leaves: Leaves) -> tuple[bool, ...]:
        return tuple(axes is not None for axes in self.axes(leaves))

    def __repr__(self) -> str:
        return f"matrices({dict(self.globs) or ''})"


def unsettled(path: str, shape: Shape) -> InputError:
    return InputError(
        f"neither its name nor its shape {shape} says how {path!r} lies as a matrix. Pass "
        f"routing={{{path!r}: choice}}, with 'matrix' for a stack of matrices in the last two "
        "axes, 'conv' for a convolution, gradtx.MatrixAxes(inputs, outputs), or 'adamw'."
    )
