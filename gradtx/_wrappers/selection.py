"""Applying transformations to some of the leaves."""

from collections.abc import Mapping
from typing import Any

import optax

from gradtx._core.pairs import stages_of
from gradtx._core.stage import Stage
from gradtx._core.transformation import transformation
from gradtx._inputs.checks import InputError
from gradtx._inputs.masks import Labels, Mask, Selection, selecting
from gradtx._routing.routing import Router, Routing


@transformation
def masked(tx: optax.GradientTransformation, mask: Mask) -> list[Stage]:
    """Applies `tx` to the leaves in `mask` alone. The others hold no state for it.

    Round a stage such as clipping, the others pass through unchanged. Round a whole optimizer they
    stay put, unless another optimizer in the same `gradtx.chain` takes them. If that turns on a
    stage whose kind is not known, such as one of Optax's, an error asks you to `declare` it.

    Args:
        tx: Any transformation.
        mask: A boolean tree, a function of the params, or path globs.
    """
    selections = selecting(mask)
    return [stage.restricted(selections) for stage in stages_of(tx)]


@transformation
def freeze(tx: optax.GradientTransformation, mask: Mask) -> list[Any]:
    """Runs `tx`, but holds the leaves in `mask` still.

    A frozen leaf has no state, no update and no part in any norm, in `tx` or in the rest of the
    `gradtx.chain` round it.

    Example:
        >>> tx = gradtx.freeze(gradtx.adamw(1e-3), "!*lora*")  # Train the adapters alone.
    """
    selections = selecting(False if mask is None else mask)
    return [tx, Stage("freeze", "freeze", "gradient", selections=selections)]


@transformation
def partition(transforms: Mapping[Any, optax.GradientTransformation], labels: Any) -> list[Stage]:
    """Gives each leaf the transformation that its label names.

    Args:
        transforms: A transformation for each label. Every one must be used.
        labels: A tree of labels, a function from the params to one, or a dict from path globs to
            labels, in which the first match counts.

    Example:
        >>> rules = {"fast": gradtx.adam(1e-2), "slow": gradtx.adam(1e-4)}
        >>> tx = gradtx.partition(rules, {"head": "fast", "*": "slow"})
    """
    if not isinstance(transforms, Mapping) or not transforms:
        raise InputError(f"transforms must be a dict by label: {transforms!r}.")
    names = tuple(sorted(transforms, key=str))
    labelling = Labels.of(labels, names)
    return [
        stage.restricted((Selection(labelling, name),), str(name))
        for name in names
        for stage in stages_of(transforms[name])
    ]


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
    return [
        stage.restricted((Selection(router, is_matrix),))
        for is_matrix, tx in ((True, matrices), (False, others))
        for stage in stages_of(tx)
    ]
