"""One call of `update`, and a stage's place in it."""

import dataclasses
from typing import Any, NamedTuple

from jax import Array

from gradtx._core.decay import setting_at
from gradtx._core.plan import Plan
from gradtx._core.stage import Stage
from gradtx._inputs.checks import InputError


class Call(NamedTuple):
    """What one call of `update` was given, besides the gradients and the state."""

    plan: Plan
    has_params: bool
    exact: list[Any]
    extra: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Place:
    """A stage in one update: where its state lies, and what it acts on."""

    stage: Stage
    address: tuple[str, ...]
    state: Any
    count: Array
    members: frozenset[int]
    chain_members: frozenset[int]
    gate: Array | None = None
    later_scale: Any = None
    """The product of the `scale`s that follow, for a stage that reports its rate."""

    def settings(self) -> dict[str, Any]:
        """The settings that may be traced, as they are in this update."""
        return setting_at(self.stage.traced_settings, self.count)

    def scalars(self) -> dict[str, Any]:
        names = *self.stage.scalars, *self.stage.corrections.values()
        return {name: self.state[name] for name in names}

    def extra(self, call: Call) -> dict[str, Any]:
        """The extra arguments that the stage asks for."""
        if missing := [name for name in self.stage.extra_args if name not in call.extra]:
            raise InputError(
                f"{self.stage.name} needs {missing[0]}. "
                f"Call update(grads, state, params, {missing[0]}=...)."
            )
        return {name: call.extra[name] for name in self.stage.extra_args}
