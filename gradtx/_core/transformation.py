"""The `(init, update)` pair, and how factories put one together."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec

import optax

from gradtx._core.foreign import foreign
from gradtx._core.pipeline import Pipeline
from gradtx._core.plan import check_order
from gradtx._core.stage import ChainState, Stage, show, walk
from gradtx._inputs.checks import InputError, checked
from gradtx._inputs.leaves import Tree

_P = ParamSpec("_P")


# Bound methods would compare by identity, and so compile once for each equal optimizer.
@dataclasses.dataclass(frozen=True)
class _Init:
    pipeline: Pipeline
    __name__ = "init"

    def __call__(self, params: Tree) -> ChainState:
        return self.pipeline.init(params)


@dataclasses.dataclass(frozen=True)
class _Update:
    pipeline: Pipeline
    __name__ = "update"

    def __call__(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, ChainState]:
        return self.pipeline.update(updates, state, params, extra)


class Transformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """A pair of pure functions, usable wherever an Optax transformation is.

    `init(params)` returns the first state. `update(grads, state, params=None, **extra)` returns
    the updates to add to the params, and the next state. Transformations with equal settings
    compare and hash equal, and pickle if their schedules and mask functions do.
    """

    __slots__ = ()
    init: Callable[[Tree], ChainState]
    update: Callable[..., tuple[Tree, ChainState]]

    def __repr__(self) -> str:
        pipeline = pipeline_of(self)
        return show(pipeline.stages) if pipeline else super().__repr__()


def pipeline_of(tx: Any) -> Pipeline | None:
    """The pipeline behind both functions of `tx`, if there is one."""
    init, update = getattr(tx, "init", None), getattr(tx, "update", None)
    ours = isinstance(init, _Init) and isinstance(update, _Update)
    return init.pipeline if ours and init.pipeline == update.pipeline else None  # type: ignore[union-attr]


def stages_of(tx: Any) -> tuple[Stage, ...]:
    """The stages of any transformation."""
    if pipeline := pipeline_of(tx):
        return pipeline.stages
    if isinstance(tx, tuple) and len(tx) == 2 and all(map(callable, tx)):
        tx = tx if hasattr(tx, "init") else optax.GradientTransformation(*tx)
    if callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None)):
        return (foreign(tx),)
    if name := getattr(tx, "__name__", None):
        raise InputError(f"got the function {name}, not a transformation. Call it: {name}(...).")
    remedy = " Unpack it with *." if isinstance(tx, list | tuple) else ""
    raise InputError(f"expected an (init, update) pair, but got {tx!r}.{remedy}")


def assemble(stages: Iterable[Stage], name: str, series: bool = False) -> Transformation:
    """The transformation that runs `stages`. Its errors speak of `name`."""
    stages = tuple(stages)
    everything = list(walk(stages))
    for selections in {stage.selections for stage in everything}:
        check_order([stage for stage in everything if {*selections}.issuperset(stage.selections)])
    pipeline = Pipeline(stages, name, series)
    return Transformation(_Init(pipeline), _Update(pipeline))


def transformation(function: Callable[_P, Any]) -> Callable[_P, Transformation]:
    """Makes a public factory from one that returns a stage or a list of stages and chains.

    The factory checks its arguments, and errors from what it builds carry its name.
    """

    @functools.wraps(function)
    def build(*args: _P.args, **kwargs: _P.kwargs) -> Transformation:
        parts = function(*args, **kwargs)
        stages = [
            stage
            for part in (parts if isinstance(parts, list) else [parts])
            for stage in ((part,) if isinstance(part, Stage) else stages_of(part))
        ]
        return assemble(stages, function.__name__)

    signature = inspect.signature(function).replace(return_annotation=Transformation)
    build.__signature__ = signature  # type: ignore[attr-defined]
    return checked(build)


@transformation
def chain(*transforms: optax.GradientTransformation) -> list[Any]:
    """Runs transformations one after another. They may be gradtx's, Optax's or any such pair.

    Two things travel down a chain: the direction, and the gradient that it came from. Stages
    before the first momentum stage change both; from there on they change only the direction. So
    `scale_by_rms` measures the gradient even after momentum. Nesting chains changes nothing.

    Example:
        >>> tx = gradtx.chain(
        ...     gradtx.scale_by_momentum(0.9), gradtx.scale_by_rms(0.999), gradtx.scale(-1e-3)
        ... )  # Adam without bias correction
    """
    return list(transforms)
