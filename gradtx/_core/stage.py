"""What a chain is made of, and what it keeps."""

import dataclasses
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax import Array

from gradtx._core.decay import Decay
from gradtx._core.state import Slot
from gradtx._inputs.checks import InputError
from gradtx._inputs.masks import Selection
from gradtx._routing.routing import Router

Kind = Literal["step", "gradient", "before_step"]
"""What a stage declares itself to be. `declare` describes them."""


class Definition(NamedTuple):
    """The part of a stage that shapes the compiled program. `lift` describes the fields."""

    function: Any = None
    static_settings: tuple[tuple[str, Any], ...] = ()
    slots: tuple[tuple[str, Slot], ...] = ()
    storage: str = "float32"
    prepare: Callable[..., dict[str, Any]] | None = None
    momentum: str | None = None
    elementwise: bool = False
    every_step: bool = False
    squares: bool = False
    bounds_result: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class Stage:
    """One link of a chain: a rule for one array, a function of the tree, or a foreign pair."""

    name: str
    form: Literal["rule", "tree", "foreign", "freeze"]
    kind: Kind | Literal["negation", "zero"] | None = None
    """`None` if undeclared. "negation" is `scale(-1)`, and "zero" is `optax.set_to_zero()`."""
    definition: Definition = Definition()  # noqa: RUF009
    traced_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Numbers, schedules and decays, whose values do not shape the program."""
    scalars: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The first value of the state that all leaves share."""
    router: Router | None = None
    random_seed: Any = None
    extra_args: tuple[str, ...] = ()
    pair: Any = None
    inner: tuple["Stage", ...] | None = None
    build_inner: Callable[..., Any] | None = None
    selections: tuple[Selection, ...] = ()
    """The stage acts on the leaves that are in all of these. The outermost comes first."""
    label: str = ""

    @property
    def corrections(self) -> dict[str, str]:
        """For each bias-corrected decay, the key of its 1 - Πβ in the state."""
        decays = {k: v for k, v in self.traced_settings.items() if isinstance(v, Decay)}
        fresh = [k for k, decay in decays.items() if decay.bias_correction and decay.weight is None]
        return {name: f"{name}_weight" for name in fresh}

    @property
    def entries(self) -> set[str]:
        """The keys of the stage's state."""
        inner = () if self.inner is None else ("inner",)
        return {*dict(self.definition.slots), *self.scalars, *self.corrections.values(), *inner}

    @property
    def has_state(self) -> bool:
        return self.form == "foreign" or bool(self.entries)

    def restricted(self, selections: tuple[Selection, ...], label: str = "") -> "Stage":
        """This stage, and those in it, on fewer leaves. A matrix rule follows their routing."""
        router = self.router
        for selection in reversed(selections):
            if router and not router.globs and isinstance(selection.labels, Router):
                router = selection.labels if selection.value else router
        return dataclasses.replace(
            self,
            router=router,
            selections=(*selections, *self.selections),
            label="_".join(filter(None, (label, self.label))),
            inner=self.inner and tuple(stage.restricted(selections, label) for stage in self.inner),
        )

    def __repr__(self) -> str:
        storage = self.definition.storage
        pairs = [*self.traced_settings.items(), *self.definition.static_settings]
        pairs += [("storage", storage)] if storage != "float32" else []
        pairs += [("mask", selection) for selection in self.selections]
        inner = [] if self.inner is None else [show(self.inner)]
        return f"{self.name}({', '.join(inner + [f'{k}={v!r}' for k, v in pairs if k[0] != '_'])})"


def show(stages: Sequence[Stage]) -> str:
    return repr(stages[0]) if len(stages) == 1 else f"chain({', '.join(map(repr, stages))})"


def walk(stages: Sequence[Stage]) -> Iterator[Stage]:
    """Every stage, wrapped ones included, in the order in which they act."""
    for stage in stages:
        yield stage
        yield from walk(stage.inner or ())


def key_of(position: int, stage: Stage) -> str:
    """The key of a stage in `ChainState.stages`."""
    return f"{position}_{stage.name}" + (f"__{stage.label}" if stage.label else "")


class ChainState(NamedTuple):
    """The state of every gradtx transformation."""

    count: Array  # type: ignore[assignment]
    """The number of updates so far."""
    stages: dict[str, Any]
    """The state of each stage that has any, by position and name."""
    exact: Any = None
    """For weights narrower than float32, the digits that rounding takes from them."""

    @property
    def hyperparams(self) -> MutableMapping[str, Any]:
        """The values that `inject_hyperparams` keeps. Assign to an entry to change it."""
        holders = [kept for kept in stage_states(self) if kept.name == "inject_hyperparams"]
        if not holders:
            raise AttributeError("the state has no hyperparams: use inject_hyperparams.")
        return _Hyperparams(holders) if holders[1:] else holders[0].state["hyperparams"]


class StageState(NamedTuple):
    """One entry of `chain.stages`, with its key taken apart."""

    chain: Any
    name: str
    label: str
    state: Any

    def title(self, name: str, taken: Any = ()) -> str:
        """What to call one of its values, so that those of other stages keep their names."""
        name += f"/{self.label}" if self.label else ""
        while name in taken:
            name += "'"
        return name


def stage_states(tree: Any) -> Iterator[StageState]:
    """The state of each stage of every gradtx chain in `tree`, in the order in which they act."""
    for node in jax.tree.leaves(tree, is_leaf=lambda x: type(x) in (ChainState, tuple)):
        if isinstance(node, ChainState):
            for key in sorted(node.stages, key=lambda key: int(key.partition("_")[0])):
                name, _, label = key.partition("_")[2].partition("__")
                state, is_foreign = node.stages[key], name == "foreign"
                yield StageState(node, name, label, {} if is_foreign else state)
                yield from stage_states(state if is_foreign else state.get("inner"))
        for part in node if type(node) is tuple else ():  # The stages of an optax.chain.
            if hasattr(part, "_fields") and not isinstance(part, ChainState):
                yield StageState(None, "foreign", "", {})
            yield from stage_states(part)


class _Hyperparams(MutableMapping[str, Any]):
    """The values of several injections. A name alone stands for all that have it."""

    def __init__(self, holders: list[StageState]) -> None:
        self._places: dict[str, tuple[dict[str, Any], str]] = {}
        for kept in holders:
            for name in (values := kept.state["hyperparams"]):
                shared = sum(name in other.state["hyperparams"] for other in holders) > 1
                taken = {*self._places, name} if shared else ()
                self._places[kept.title(name, taken)] = values, name

    def _find(self, key: str) -> list[tuple[dict[str, Any], str]]:
        found = [place for title, place in self._places.items() if key in (title, place[1])]
        if not found:
            raise KeyError(f"hyperparams has no {key!r}, only {list(self)}.")
        return found

    def __getitem__(self, key: str) -> Any:
        (values, name), *others = self._find(key)
        if others:
            raise InputError(f"several stages have a {key}. Read one of {list(self)}.")
        return values[name]

    def __setitem__(self, key: str, value: Any) -> None:
        for values, name in self._find(key):
            values[name] = value + 0  # One array in two places could not be donated.

    def __delitem__(self, key: str) -> None:
        raise TypeError("a hyperparameter cannot be removed.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
