"""What a chain is made of."""

import dataclasses
import enum
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array

from gradtx._inputs.checks import InputError
from gradtx._inputs.leaves import Leaves
from gradtx._inputs.masks import Selection

if TYPE_CHECKING:
    from gradtx._core.flow import Flow
    from gradtx._core.plan import Plan


class Role(enum.Enum):
    """What a stage means for the order of a chain and for whether it ends in a step."""

    NONE = enum.auto()
    RATE = enum.auto()
    """Turns a direction into a step downhill."""
    NEGATE = enum.auto()
    """Multiplies by -1: a learning rate of 1, unless another one follows."""
    SCALE = enum.auto()
    """Multiplies by a number whose sign is not known."""
    UPHILL = enum.auto()
    """Needs a direction that still points uphill, as weight decay does."""
    OPTAX = enum.auto()
    """One of Optax's, which may hide a learning rate."""
    FREEZE = enum.auto()
    """Takes its leaves out of the whole chain."""


class ChainState(NamedTuple):
    """The state of every gradtx transformation."""

    count: Array  # type: ignore[assignment]
    """The number of updates so far."""
    stages: dict[str, Any]
    """The state of each stage that has any, by position and name."""
    exact: Any = None
    """For weights narrower than float32, the digits that rounding takes from them."""

    @property
    def hyperparams(self) -> dict[str, Any]:
        """The values that `inject_hyperparams` keeps. Assign to an entry to change it."""
        for _, _, state in stage_states(self):
            if "hyperparams" in state:
                return state["hyperparams"]
        raise AttributeError(
            "the state has no hyperparams: wrap the factory in inject_hyperparams."
        )


def stage_states(tree: Any) -> Iterator[tuple[ChainState, str, dict[str, Any]]]:
    """The chain, key and state of each gradtx stage anywhere in `tree`, in the order they act."""
    for chain in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, ChainState)):
        if isinstance(chain, ChainState):
            for key in sorted(chain.stages, key=lambda key: int(key.partition("_")[0])):
                state = chain.stages[key]
                if key.split("_")[1] == "foreign":
                    yield from stage_states(state)
                else:
                    yield chain, key, state
                    yield from stage_states(state.get("inner"))


def value_at(hyperparameter: Any, count: Any) -> Any:
    """The value of a number or schedule at step `count`."""
    if not callable(hyperparameter):
        return hyperparameter
    value = hyperparameter(count)
    if isinstance(value, int | float):
        return float(value)
    if not hasattr(value, "dtype") or value.shape != ():
        raise InputError(f"the schedule {hyperparameter!r} must return one number, not {value!r}.")
    return jnp.asarray(value, float)


@functools.partial(jax.jit, inline=True)
def tick(count: Array, gate: Any = None) -> Array:
    """`count` plus one, unless `gate` is false or the count would overflow."""
    room = count < jnp.iinfo(jnp.int32).max
    return count + (room if gate is None else room & gate).astype(jnp.int32)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class _Fields:
    """Tells type checkers that every subclass is a dataclass."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Stage(_Fields):
    """One step of a chain: its settings, and what it does to a `Flow`."""

    name: str
    numbers: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Settings that may be traced or scheduled."""
    options: tuple[tuple[str, Any], ...] = ()
    """Settings that shape the program. Names with a leading underscore are not printed."""
    inner: tuple["Stage", ...] = ()
    """The chain that this stage wraps."""
    selections: tuple[Selection, ...] = ()
    """The stage acts on the leaves that are in all of these."""
    label: str = ""
    role: Role = Role.NONE

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True, repr=False)(cls)

    def has_state(self) -> bool:
        return True

    def init(self, plan: "Plan") -> Any:
        """The first state."""
        return None

    def update(self, flow: "Flow", state: Any) -> Any:
        """Moves `flow` on and returns the next state, which is complete once `flow` is flushed."""
        return state

    def flips(self, leaves: Leaves) -> bool | None:
        """Whether the stage turns a gradient into a step downhill. `None` if it may."""
        return None if self.role in (Role.NEGATE, Role.SCALE) else self.role is Role.RATE

    def summary(self, plan: "Plan", leaf: int) -> str:
        """A word or two on what the stage does to that leaf."""
        return self.name.removeprefix("scale_by_")

    def option(self, name: str) -> Any:
        return dict(self.options)[name]

    def number(self, name: str, flow: "Flow") -> Any:
        return value_at(self.numbers[name], flow.count)

    def restricted(self, selections: tuple[Selection, ...], label: str = "") -> Self:
        """This stage, and those in it, on fewer leaves."""
        return dataclasses.replace(
            self,
            selections=(*selections, *self.selections),
            label="_".join(filter(None, (label, self.label))),
            inner=tuple(stage.restricted(selections, label) for stage in self.inner),
        )

    def __repr__(self) -> str:
        pairs = (*self.numbers.items(), *self.options)
        settings = [f"{k}={v!r}" for k, v in pairs if not k.startswith("_")]
        inner = [show(self.inner)] if self.inner else []
        masks = [f"mask={selection!r}" for selection in self.selections]
        return f"{self.name}({', '.join(inner + settings + masks)})"


def show(stages: Sequence[Stage]) -> str:
    return repr(stages[0]) if len(stages) == 1 else f"chain({', '.join(map(repr, stages))})"


def walk(stages: Sequence[Stage]) -> Iterator[Stage]:
    """Every stage, wrapped ones included, in the order in which they act."""
    for stage in stages:
        yield stage
        yield from walk(stage.inner)


def key_of(position: int, stage: Stage) -> str:
    """The key of a stage in `ChainState.stages`."""
    return f"{position}_{stage.name}" + (f"__{stage.label}" if stage.label else "")
