"""What follows from the kinds that stages declare. Nothing here runs a stage."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from gradtx._core.stage import Stage
from gradtx._inputs.checks import InputError

UNSURE = (None, "negation")


def ends_in_step(stages: Iterable[Stage]) -> bool | None:
    """Whether these stages hold a learning rate. `None` if that rests on an undeclared one.

    `scale(-1)` is a rate of 1, but as the first stage it may as well be meant to maximise.
    """
    kinds = [stage.kind for stage in stages if stage.inner is None or stage.kind != "gradient"]
    if "step" in kinds or "negation" in kinds[1:]:
        return True
    return None if any(kind in UNSURE for kind in kinds) else False


def undeclared(question: str, stages: Iterable[Stage]) -> InputError:
    names = [
        "an (init, update) pair" if stage.form == "foreign" else stage.name
        for stage in stages
        if stage.kind in UNSURE
    ]
    return InputError(
        f"{question} depends on whether {' or '.join(dict.fromkeys(names))} holds a learning rate, "
        'and that is not declared. Wrap it as gradtx.declare(tx, "step") if it does, or as '
        'gradtx.declare(tx, "gradient") if it only edits the gradient.'
    )


def check_order(stages: Sequence[Stage], where: str = "", is_whole: bool = False) -> None:
    """Refuses an order that would climb the loss. Unless `is_whole`, more stages may follow."""
    rate = None
    for position, stage in enumerate(stages):
        if rate and stage.kind in ("step", "negation"):
            raise InputError(
                f"two learning-rate stages, {rate!r} and {stage!r}, each flip the sign{where}, so "
                "the loss would rise. Keep one, and rescale with a positive scale(...)."
            )
        if rate and stage.kind == "before_step":
            raise InputError(
                f"{stage.name} comes after the learning rate, {rate!r}{where}, so it would push "
                "uphill, and the loss or the weights would grow. Move it before the learning rate."
            )
        negates = is_whole and position and stage.kind == "negation"
        if stage.kind == "step" or (negates and ends_in_step(stages[position + 1 :]) is False):
            rate = stage


def check_orders(stages: Sequence[Stage]) -> None:
    """`check_order` for the stages that leaves must share, whatever the params are."""
    positions = collections.defaultdict(list)
    for position, stage in enumerate(stages):
        positions[stage.selections].append(position)
    for selections in positions:
        around = (positions.get(selections[:depth], []) for depth in range(len(selections) + 1))
        check_order([stages[k] for k in sorted(k for found in around for k in found)])


def with_derived_kinds(stages: Sequence[Stage], taken: Iterable[Sequence[int]]) -> list[Stage]:
    """Declares what the chain shows: whatever feeds a learning rate gives it a gradient.

    Each of `taken` lists the positions of the stages that some leaf takes.
    """
    derived = list(stages)
    for positions in taken:
        rate = next((k for k in positions if stages[k].kind == "step"), -1)
        for k in positions:
            if k < rate and stages[k].kind in UNSURE:
                derived[k] = dataclasses.replace(stages[k], kind="gradient")
    return derived


def ends_in_zero(stages: Sequence[Stage]) -> bool:
    """Whether `optax.set_to_zero()` has the last word."""
    loud = [s.kind for s in stages if s.kind != "gradient" or s.random_seed is not None]
    return loud[-1:] == ["zero"]


def stays_put(own: Sequence[Stage], missed: Sequence[Sequence[Stage]], path: str) -> bool:
    """Whether a leaf must not move, because `masked` keeps an optimizer from it and no other
    takes it. `own` are its stages, and `missed` those behind each mask that leaves it out."""
    own_step = ends_in_step(own)
    optimizers = [stages for stages in missed if ends_in_step(stages) is not False]
    if own_step or not optimizers:
        return False
    if own_step is False and any(map(ends_in_step, optimizers)):
        return True
    # Masks that share out the leaves: this one has an undeclared stage to itself.
    masks = [{*stage.selections} for stage in own if stage.kind in UNSURE]
    if all(any(mask - {*stages[0].selections} for mask in masks) for stages in optimizers):
        return False
    unsure = [stage for stages in (*optimizers, own) for stage in stages]
    raise undeclared(f"what becomes of {path!r}, which a mask leaves out,", unsure)
