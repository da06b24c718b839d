"""Which stages each leaf passes through, and whether that route makes sense."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from gradtx._core.checks import InputError
from gradtx._core.leaves import Leaves
from gradtx._core.masks import Selection
from gradtx._core.stage import ChainState, Role, Stage, key_of, walk


def check_order(route: Sequence[Stage], where: str = "", complete: bool = False) -> None:
    """Refuses a route that would climb the loss. Unless `complete`, more stages may follow."""
    rate = None
    for position, stage in enumerate(route):
        if rate and stage.role in (Role.RATE, Role.NEGATE):
            raise InputError(
                f"two learning-rate stages, {rate!r} and {stage!r}, each flip the sign{where}, so "
                "the loss would rise. Keep one, and rescale with a positive scale(...)."
            )
        if stage.role is Role.UPHILL:
            flip = rate or (_last_flip(route[:position], route[position:]) if complete else None)
            if flip:
                raise InputError(
                    f"{stage.name} comes after the learning rate, {flip!r}{where}, so it would "
                    "push uphill, and the loss or the weights would grow. "
                    "Move it before the learning rate."
                )
        if stage.role is Role.RATE:
            rate = stage


def _flips(stage: Stage) -> bool:
    return stage.role in (Role.RATE, Role.NEGATE, Role.SCALE) or stage.descends()


def _last_flip(before: Sequence[Stage], after: Sequence[Stage]) -> Stage | None:
    if any(stage.role is Role.RATE for stage in after) or any(map(_flips, after)):
        return None
    return next((s for s in before[1:] if s.role is Role.NEGATE), None) or next(
        (s for s in before if s.descends()), None
    )


def _is_optimizer(route: Sequence[Stage]) -> bool:
    return any(s.role is Role.RATE for s in route) or any(s.descends() for s in route)


def _is_step(route: Sequence[Stage]) -> bool:
    """Whether `route` gives something to add to the weights, rather than an edited gradient."""
    return any(s.role in (Role.NEGATE, Role.SCALE) for s in route[1:]) or _is_optimizer(route)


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
            check_order(route, where, complete=True)
        masked = any(len(route) < len(self._stages) for route, _ in self.routes)
        if masked and (self.stepped or _is_optimizer(self._stages)):
            # Round a whole optimizer, a leaf that no learning rate reaches must stay put.
            self.routes = [
                (route, members)
                for route, members in self.routes
                if _is_step(route) or any(_flips(stage) for stage in route if stage.selections)
            ]
        self.trained = sorted(i for _, members in self.routes for i in members)
        """The leaves that the chain acts on at all."""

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
        return any(_is_step(route) for route, _ in self.routes)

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
