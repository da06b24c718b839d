"""Which stages each leaf takes."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradtx._core import kinds
from gradtx._core.stage import Stage, walk
from gradtx._inputs.checks import InputError
from gradtx._inputs.leaves import Leaves
from gradtx._inputs.masks import Selection
from gradtx._precision.rounding import is_narrow
from gradtx._routing.axes import MatrixAxes
from gradtx._routing.layers import UNSETTLED
from gradtx._routing.routing import unsettled


def _may_overflow(stages: list[Stage]) -> bool:
    """Whether a stage squares the gradient, and that does not come straight from a clip."""
    definitions = [stage.definition for stage in stages]
    if not any(definition.squares for definition in definitions):
        return False
    first = next(k for k, x in enumerate(definitions) if x.squares or x.momentum)
    return not (first and definitions[first - 1].bounds_result)


class Plan:
    """A chain laid over one tree of parameters. Leaves are known by their index in `leaves`."""

    def __init__(self, stages: Sequence[Stage], leaves: Leaves) -> None:
        self.leaves = leaves
        self._floats = frozenset(leaves.floats)
        self._by_value: dict[Any, dict[Any, set[int]]] = {}
        self.groups = self._group(list(walk(stages)))
        """Each list of stages that some trained leaves take, with those leaves."""
        self.trained = frozenset(i for _, members in self.groups for i in members)
        """The leaves that the chain acts on at all."""
        answers = [kinds.ends_in_step(own) for own, _ in self.groups]
        self.ends_in_step = any(answers) or (None if None in answers else False)
        """Whether the result is added to the weights. `None` if that is not declared."""
        self.squared = self.meeting(_may_overflow)
        """The leaves whose gradient must be cut off, because some stage squares it."""

    def meeting(self, test: Callable[[list[Stage]], bool]) -> set[int]:
        """The trained leaves whose stages pass `test`."""
        return {i for own, members in self.groups if test(own) for i in members}

    def members(self, stage: Stage) -> frozenset[int]:
        """The trained leaves in all of the selections of `stage`."""
        return self._select(self.trained, stage.selections)

    def axes(self, stage: Stage, members: Iterable[int]) -> dict[int, MatrixAxes | None]:
        """Those of `members` that `stage` acts on. A matrix rule is told how each lies."""
        if stage.router is None:
            return dict.fromkeys(members)
        found = stage.router.axes(self.leaves)
        for i in sorted(members):
            if found[i] == UNSETTLED:
                raise unsettled(self.leaves.paths[i], self.leaves.arrays[i].shape)
        return {i: found[i] for i in members if found[i]}

    def narrow(self) -> list[int]:
        """The leaves that take steps on weights narrower than float32."""
        arrays = self.leaves.arrays
        narrow = [i for i in self.leaves.floats if i in self.trained and is_narrow(arrays[i].dtype)]
        if not narrow or self.ends_in_step is False:
            return []
        worst = min(narrow, key=lambda i: arrays[i].dtype.itemsize)
        subject = f"{self.leaves.paths[worst]!r}, which is {arrays[worst].dtype},"
        if self.ends_in_step is None:
            stages = [stage for own, _ in self.groups for stage in own]
            raise kinds.undeclared(f"keeping small steps on {subject}", stages)
        if arrays[worst].dtype.itemsize < 2:
            raise InputError(
                f"{subject} is too coarse to take updates in its own dtype. Freeze it, or keep it "
                "in bfloat16 or wider and cast it in the forward pass."
            )
        return narrow

    def _select(self, leaves: frozenset[int], selections: Sequence[Selection]) -> frozenset[int]:
        for labels, value, _ in selections:
            if labels not in self._by_value:
                self._by_value[labels] = collections.defaultdict(set)
                for i, found in enumerate(labels.evaluate(self.leaves)):
                    self._by_value[labels][found].add(i)
            leaves = leaves & self._by_value[labels][value]
        return leaves

    def _group(self, stages: list[Stage]) -> list[tuple[list[Stage], list[int]]]:
        taking = self._by_positions(stages)
        stages = kinds.with_derived_kinds(stages, taking)
        masked = [stage for stage in stages if any(s.is_mask for s in stage.selections)]
        may_step = kinds.ends_in_step(stages) is not False
        groups = []
        for positions, members in taking.items():
            own, path = [stages[k] for k in positions], self.leaves.paths[members[0]]
            kinds.check_order(own, f" for {path!r}" if len(taking) > 1 else "", is_whole=True)
            zeroed = may_step and kinds.ends_in_zero(own)
            if not (zeroed or kinds.stays_put(own, self._missed(masked, members[0]), path)):
                groups.append((own, members))
        return groups

    def _by_positions(self, stages: list[Stage]) -> dict[tuple[int, ...], list[int]]:
        """The leaves that `freeze` spares, by the positions of the stages that they take."""
        if not any(stage.selections or stage.form == "freeze" for stage in stages):
            return {tuple(range(len(stages))): self.leaves.floats} if self._floats else {}
        taken: dict[int, list[int]] = {i: [] for i in self.leaves.floats}
        for position, stage in enumerate(stages):
            for i in self._select(self._floats, stage.selections):
                taken[i].append(position)
        taking = collections.defaultdict(list)
        for i, positions in taken.items():
            if all(stages[k].form != "freeze" for k in positions):
                taking[tuple(positions)].append(i)
        return taking

    def _missed(self, stages: list[Stage], leaf: int) -> list[list[Stage]]:
        """The stages behind each `masked` that leaves out `leaf`, if no label does so first."""
        missed, alone = collections.defaultdict(list), frozenset([leaf])
        for stage in stages:
            for depth, selection in enumerate(stage.selections):
                if not self._select(alone, [selection]):
                    if selection.is_mask:
                        missed[stage.selections[: depth + 1]].append(stage)
                    break
        return list(missed.values())
