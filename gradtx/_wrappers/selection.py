"""Applying transformations to some of the leaves."""

from collections.abc import Mapping
from typing import Any

import optax

from gradtx._core.stage import Role, Stage
from gradtx._core.transformation import stages_of, transformation
from gradtx._inputs.checks import InputError
from gradtx._inputs.masks import Labels, Mask, Selection, selecting


@transformation
def masked(tx: optax.GradientTransformation, mask: Mask) -> list[Stage]:
    """Applies `tx` to the leaves in `mask` alone. The others hold no state for it.

    Round a stage such as clipping, the others pass through unchanged. Round a whole optimizer they
    stay put, unless another optimizer in the same `gradtx.chain` takes them.

    Args:
        tx: Any transformation.
        mask: A boolean tree, a function of the params, or path globs.
    """
    selections = selecting(mask)
    return [stage.restricted(selections) for stage in stages_of(tx)]


class Freeze(Stage):
    def has_state(self) -> bool:
        return False


@transformation
def freeze(tx: optax.GradientTransformation, mask: Mask) -> list[Any]:
    """Runs `tx`, but holds the leaves in `mask` still.

    A frozen leaf has no state, no update and no part in any norm, in `tx` or in the rest of the
    `gradtx.chain` round it.

    Example:
        >>> tx = gradtx.freeze(gradtx.adamw(1e-3), "!*lora*")  # Train the adapters alone.
    """
    selections = selecting(False if mask is None else mask)
    return [tx, Freeze(name="freeze", selections=selections, role=Role.FREEZE)]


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
