"""The `(init, update)` pair, and the public ways to make and apply one."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec

import jax
import numpy as np
import optax
from jax import Array

from gradtx._core.batching import map_shared
from gradtx._core.checks import Finite, Fraction, InputError, Storage, blame, check_as, checked
from gradtx._core.decay import Decay
from gradtx._core.foreign import foreign
from gradtx._core.leaves import Leaves, Tree, rebox
from gradtx._core.pipeline import Pipeline
from gradtx._core.plan import check_order
from gradtx._core.rule import make_rule
from gradtx._core.slots import Slot
from gradtx._core.stage import ChainState, Stage, show, walk
from gradtx._precision.rounding import cast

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


def lift(
    rule: Callable[..., Array],
    /,
    *,
    state: dict[str, Slot] | None = None,
    storage: Storage = "float32",
    momentum: str | None = None,
    elementwise: bool = False,
    **settings: Any,
) -> Transformation:
    """Makes a transformation from a rule for one array.

    The lift checks shapes, passes over leaves that cannot be trained, computes in at least
    float32, counts steps, evaluates schedules, shards the state and names the leaf in errors.

    Args:
        rule: `rule(leaf, state, **settings)` takes a `Leaf` and a `State` and returns the new
            direction. Define it at the top of a module, so that equal settings compare equal.
        state: For each name, a `Moment`, or a function from the parameter to a first value.
        storage: The format of each `Moment`: "float32", "bfloat16" or "int8".
        momentum: The name of the state that averages the direction, if this is a momentum stage.
        elementwise: Whether the rule is cheap enough for `Leaf.direction_again` to repeat it.
        **settings: Floats, arrays, schedules and `Decay`s reach the rule as scalars of the leaf's
            precision. Anything else must be hashable and arrives as it is.

    Example:
        >>> def signum(leaf, state, decay):
        ...     state.mu = decay.average(state.mu, leaf.direction)
        ...     return jnp.sign(state.mu)
        >>> stage = gradtx.lift(signum, state={"mu": gradtx.Moment()}, decay=gradtx.Decay(0.9))
        >>> tx = gradtx.chain(stage, gradtx.scale_by_learning_rate(1e-3))
    """
    with blame(rule.__name__):
        storage = check_as(Storage, "storage", storage)
        for name, value in settings.items():
            if isinstance(value, Decay):
                keep = check_as(Fraction, name, value.keep)
                settings[name] = dataclasses.replace(value, keep=keep)
            elif isinstance(value, np.floating | np.ndarray | jax.Array):
                settings[name] = check_as(Finite, name, value)
        stage = make_rule(
            rule, settings, state, storage=storage, momentum=momentum, elementwise=elementwise
        )
        return assemble([stage], stage.name)


@functools.partial(jax.jit, inline=True)
def _add_all(params: list[Array], updates: list[Array]) -> list[Array]:
    def add(param: Array, update: Array) -> Array:
        return cast(param + update, param.dtype)

    return map_shared(add, list(zip(params, updates, strict=True)), (x.shape for x in params))


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Adds `updates` to `params`, keeping each dtype. A `None` update leaves its leaf as it is."""
    leaves = Leaves(params)
    with blame("apply_updates"):
        steps = leaves.match(updates, "update")
    moved = [i for i, step in enumerate(steps) if step is not None and leaves.arrays[i] is not None]
    sums = _add_all([leaves.arrays[i] for i in moved], [steps[i] for i in moved])
    new = list(leaves.raw)
    for i, value in zip(moved, sums, strict=True):
        new[i] = rebox(new[i], value)
    return leaves.treedef.unflatten(new)
