"""A stage that is written for one array."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx._core.decay import Decay
from gradtx._core.flow import Flow
from gradtx._core.plan import Plan
from gradtx._core.stage import Stage, value_at
from gradtx._inputs.checks import InputError
from gradtx._lift.kernel import Kernel
from gradtx._lift.slots import Moment, Slot, boxed, declared, first_moment
from gradtx._precision.rounding import widen


def weight_key(name: str) -> str:
    return f"{name}_weight"


class Rule(Stage):
    """Applies `function(leaf, state, **settings)` to each leaf."""

    function: Callable[..., Array]
    slots: tuple[tuple[str, Slot], ...] = ()
    storage: str = "float32"
    momentum: str | None = None
    elementwise: bool = False
    heavy: bool = False

    def has_state(self) -> bool:
        return bool(self.slots or self.weights())

    def variants(self, plan: Plan, members: list[int]) -> list[tuple["Rule", list[int]]]:
        """The forms that the rule takes for different leaves, each with its leaves."""
        return [(self, members)]

    def init(self, plan: Plan) -> Any:
        leaves = plan.leaves
        columns: dict[str, dict[int, Any]] = {name: {} for name, _ in self.slots}
        for rule, members in self.variants(plan, plan.select(self.selections)):
            for name, slot in rule.slots:
                columns[name] |= {
                    i: self._first(slot, leaves.arrays[i], leaves.raw[i]) for i in members
                }
        state = {name: leaves.tree(column) for name, column in columns.items()}
        return state | {key: jnp.zeros((), float) for key in self.weights()}

    def weights(self) -> list[str]:
        decays = {k: v for k, v in self.numbers.items() if isinstance(v, Decay)}
        return [weight_key(name) for name, decay in decays.items() if decay.bias_correction]

    def _first(self, slot: Slot, param: Array, box: Any) -> Any:
        moment = slot if isinstance(slot, Moment) else declared(slot, widen(param))
        if not isinstance(moment, Moment):
            return moment
        value = param if moment.initial == "param" else None
        if moment.initial and value is None:
            value = value_at((dict(self.options) | self.numbers)[moment.initial], jnp.int32(0))
        return boxed(box, first_moment(moment, param, self.storage, value))

    def update(self, flow: Flow, state: Any) -> Any:
        state = state or {}
        wanted = {*dict(self.slots), *self.weights()}
        if missing := wanted - state.keys():
            raise InputError(
                f"the state of {self.name} has no {sorted(missing)}. It was made by another "
                "optimizer, or with other settings: use those, or call init again."
            )
        new, numbers = {}, {}
        for name, number in self.numbers.items():
            if not isinstance(number, Decay):
                numbers[name] = value_at(number, flow.count)
                continue
            key = weight_key(name)
            numbers[name] = number.at(flow.count).advance(state.get(key))
            if number.bias_correction:
                new[key] = flow.commit(numbers[name].weight, state[key])
        columns = flow.open(state, dict(self.slots), new)
        for rule, members in self.variants(flow.plan, flow.select(self)):
            flow.queue(rule._kernel(), numbers, members, columns)
        return new

    def _kernel(self) -> Kernel:
        return Kernel(
            function=self.function,
            options=self.options,
            slots=self.slots,
            storage=self.storage,
            momentum=self.momentum,
            elementwise=self.elementwise,
            heavy=self.heavy,
        )

    def update_with(
        self, flow: Flow, state: Any, numbers: dict[str, Any], scalars: dict[str, Any]
    ) -> Any:
        """For subclasses: runs the rule on other `numbers`, and keeps `scalars` as well."""
        new = Rule.update(dataclasses.replace(self, numbers=numbers, options=()), flow, state)
        new.update(flow.commit_entries(scalars, state))
        return new

    def __repr__(self) -> str:
        storage = () if self.storage == "float32" else (("storage", self.storage),)
        return Stage.__repr__(dataclasses.replace(self, options=self.options + storage))


def fixed_if_zero(setting: Any) -> Any:
    """A known zero as the int 0, which reaches the rule as it is, so that it can drop a term."""
    return 0 if isinstance(setting, float) and setting == 0 else setting


def make_rule(
    function: Callable[..., Array],
    settings: dict[str, Any] | None = None,
    state: Mapping[str, Slot] | None = None,
    *,
    kind: type[Rule] = Rule,
    **fields: Any,
) -> Rule:
    """A rule named after `function`, with its settings sorted into traced and fixed ones."""
    settings = settings or {}
    traced = (float, jax.Array, Decay)
    numbers = {k: v for k, v in settings.items() if isinstance(v, traced) or callable(v)}
    return kind(
        name=fields.pop("name", None) or function.__name__.strip("_<>"),
        function=function,
        numbers=numbers,
        options=tuple((k, v) for k, v in settings.items() if k not in numbers),
        slots=tuple((state or {}).items()),
        **fields,
    )
