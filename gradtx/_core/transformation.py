"""The `(init, update)` pair, and how factories put one together."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, get_args

import optax

from gradtx._core import ends
from gradtx._core.kinds import UNSURE, check_orders, ends_in_step
from gradtx._core.pairs import Chain, ChainFunction, chain_of, stages_of
from gradtx._core.stage import ChainState, Kind, Stage, show, walk
from gradtx._inputs.checks import InputError, blame, checked
from gradtx._inputs.leaves import Tree

_P = ParamSpec("_P")


class _Init(ChainFunction):
    __name__ = "init"

    def __call__(self, params: Tree) -> ChainState:
        with blame(self.chain.name):
            return ends.init(self.chain, params)


class _Update(ChainFunction):
    __name__ = "update"

    def __call__(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, ChainState]:
        with blame(self.chain.name):
            return ends.update(self.chain, updates, state, params, extra)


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
        ours = chain_of(self)
        return show(ours.stages) if ours else super().__repr__()


def assemble(stages: Iterable[Stage], name: str, is_series: bool = False) -> Transformation:
    """The transformation that runs `stages`. Its errors speak of `name`."""
    whole = Chain(tuple(stages), name, is_series)
    check_orders(list(walk(whole.stages)))
    return Transformation(_Init(whole), _Update(whole))


def transformation(function: Callable[_P, Any]) -> Callable[_P, Transformation]:
    """Makes a public factory from one that returns a transformation or a list of them.

    The factory checks its arguments, and errors from what it builds carry its name.
    """

    @functools.wraps(function)
    def build(*args: _P.args, **kwargs: _P.kwargs) -> Transformation:
        parts = function(*args, **kwargs)
        parts = parts if isinstance(parts, list) else [parts]
        return assemble((stage for part in parts for stage in stages_of(part)), function.__name__)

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


@transformation
def declare(tx: optax.GradientTransformation, kind: Kind) -> list[Stage]:
    """Says what a stage is, where gradtx cannot know: an `(init, update)` pair or a traced `scale`.

    `masked`, narrow weights and the check on the order of stages need this. Its state is unchanged.

    Args:
        tx: One stage, or a chain in which at most one is undeclared.
        kind: "step" if it holds a learning rate, so that its result is added to the weights;
            "gradient" if it only edits what it is given, as clipping or momentum does;
            "before_step" for an edit that would climb after the learning rate, as weight decay.

    Example:
        >>> import optax
        >>> tx = gradtx.masked(gradtx.declare(optax.adam(1e-3), "step"), "head")
    """
    check_kind(kind)
    everything = list(walk(stages := stages_of(tx)))
    chosen = [stage for stage in everything if stage.kind in UNSURE or len(everything) == 1]
    is_step = kind == "step"
    kind = (
        "gradient"
        if is_step and everything[1:] and any(s.kind == "step" for s in everything)
        else kind
    )
    if kind != "gradient" and len(chosen) > 1:
        raise InputError(f"{len(chosen)} of the stages in {tx!r} are undeclared. Declare each.")

    def declared(stage: Stage) -> Stage:
        own = kind if any(stage is other for other in chosen) else stage.kind
        inner = stage.inner and tuple(map(declared, stage.inner))
        return dataclasses.replace(stage, kind=own, inner=inner)

    result = list(map(declared, stages))
    if ends_in_step(walk(result)) != is_step:
        raise InputError(f"the stages in {tx!r} are declared already, as another kind.")
    return result


def check_kind(kind: Any) -> None:
    if kind not in get_args(Kind):
        raise InputError(f"kind must be one of {get_args(Kind)}, but is {kind!r}.")
