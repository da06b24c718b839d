"""Which stages each leaf passes through, and whether that route makes sense."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from gradtx._core.stage import ChainState, Role, Stage, key_of, walk
from gradtx._inputs.checks import InputError
from gradtx._inputs.leaves import Leaves
from gradtx._inputs.masks import Selection


def check_order(route: Sequence[Stage], leaves: Leaves | None = None, where: str = "") -> None:
    """Refuses a route that would climb the loss. Without `leaves`, more stages may follow."""
    rate = None
    for position, stage in enumerate(route):
        hidden = rate and leaves and stage.role is Role.OPTAX and stage.flips(leaves)
        if rate and (hidden or stage.role in (Role.RATE, Role.NEGATE)):
            raise InputError(
                f"two learning-rate stages, {rate!r} and {stage!r}, each flip the sign{where}, so "
                "the loss would rise. Keep one, and rescale with a positive scale(...)."
            )
        if stage.role is Role.UPHILL:
            flip = rate or (leaves and _last_flip(route[:position], route[position + 1 :], leaves))
            if flip:
                raise InputError(
                    f"{stage.name} comes after the learning rate, {flip!r}{where}, so it would "
                    "push uphill, and the loss or the weights would grow. "
                    "Move it before the learning rate."
                )
        if stage.role is Role.RATE:
            rate = stage


def _has_rate(stages: Sequence[Stage]) -> bool:
    return any(stage.role is Role.RATE for stage in stages)


def _may_flip(stages: Sequence[Stage], leaves: Leaves) -> bool:
    return _has_rate(stages) or any(stage.flips(leaves) is not False for stage in stages)


def _surely_flips(stages: Sequence[Stage], leaves: Leaves) -> bool:
    return _has_rate(stages) or any(stage.flips(leaves) for stage in stages)


def _last_flip(before: Sequence[Stage], after: Sequence[Stage], leaves: Leaves) -> Stage | None:
    if _may_flip(after, leaves):
        return None
    return next(
        (s for k, s in enumerate(before) if (k and s.role is Role.NEGATE) or s.flips(leaves)), None
    )


def _is_step(route: Sequence[Stage], leaves: Leaves) -> bool:
    """Whether `route` gives something to add to the weights, rather than an edited gradient."""
    edits_first = bool(route) and route[0].role in (Role.NEGATE, Role.SCALE)
    return _may_flip(route[edits_first:], leaves)


class Plan:
    """A chain laid over one tree of parameters."""

    def __init__(self, stages: Sequence[Stage], leaves: Leaves, floats: Sequence[int]) -> None:
        self.leaves = leaves
        self._stages = list(walk(stages))
        self._values: dict[Any, tuple[Any, ...]] = {}
        self.routes = self._group(floats)
        """Each list of stages that some leaves take, with those leaves."""
        for route, members in self.routes:
            where = f" for {leaves.paths[members[0]]!r}" if len(self.routes) > 1 else ""
            check_order(route, leaves, where)
        self.routes = [
            (route, members) for route, members in self.routes if not self._left_out(route)
        ]
        self.trained = sorted(i for _, members in self.routes for i in members)
        """The leaves that the chain acts on at all."""

    def _left_out(self, route: list[Stage]) -> bool:
        """Whether `route` misses a masked optimizer and finds no other, and so must stay put."""
        if _has_rate(route):
            return False
        missed = [s for s in self._stages if not any(s is taken for taken in route)]
        missed = [s for s in missed if s.role not in (Role.NEGATE, Role.SCALE)]
        if not _may_flip(missed, self.leaves):
            return False
        own = [stage for stage in route if stage.selections]
        finds = _surely_flips if _surely_flips(missed, self.leaves) else _may_flip
        return not (finds(route, self.leaves) or _may_flip(own, self.leaves))

    def _group(self, floats: Sequence[int]) -> list[tuple[list[Stage], list[int]]]:
        selections = list({s: None for stage in self._stages for s in stage.selections})
        groups: dict[tuple[Any, ...], list[int]] = {(): list(floats)} if floats else {}
        if selections:
            groups = {}
            rows = list(zip(*(self.values(s.labels) for s in selections), strict=True))
            for i in floats:
                groups.setdefault(rows[i], []).append(i)
        routes = []
        for row, members in groups.items():
            inside = {s for s, value in zip(selections, row, strict=True) if value == s.value}
            route = [stage for stage in self._stages if inside.issuperset(stage.selections)]
            if all(stage.role is not Role.FREEZE for stage in route):
                routes.append((route, members))
        return routes

    def values(self, labels: Any) -> tuple[Any, ...]:
        """What `labels` gives each leaf."""
        if labels not in self._values:
            self._values[labels] = labels.evaluate(self.leaves)
        return self._values[labels]

    @functools.cached_property
    def stepped(self) -> bool:
        """Whether the chain's result is added to the weights."""
        return any(_is_step(route, self.leaves) for route, _ in self.routes)

    def select(self, selections: Sequence[Selection]) -> list[int]:
        """The trained leaves that are in all of `selections`."""
        chosen = self.trained
        for selection in selections:
            values = self.values(selection.labels)
            chosen = [i for i in chosen if values[i] == selection.value]
        return chosen

    def init(self, stages: Sequence[Stage]) -> ChainState:
        # Stages without state run too, so that they can refuse these params now.
        states = {key_of(k, stage): (stage, stage.init(self)) for k, stage in enumerate(stages)}
        kept = {key: state for key, (stage, state) in states.items() if stage.has_state()}
        return ChainState(jnp.zeros((), jnp.int32), kept)
