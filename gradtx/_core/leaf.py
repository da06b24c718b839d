"""One leaf on its way through a run of rules."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import _cpu
from gradtx._compute.arithmetic import bounded
from gradtx._compute.sharding import require_whole, share_out, varying_axes
from gradtx._core.stage import Definition
from gradtx._core.state import State, leaf_state, open_slot
from gradtx._inputs.checks import InputError
from gradtx._precision.compensation import exact_weight
from gradtx._precision.rounding import cast, compute_dtype, real_dtype, widen
from gradtx._routing.axes import MatrixAxes, as_leaf, as_matrices


class Signal(NamedTuple):
    """What travels down a chain for one leaf. A momentum stage sets the second and third field."""

    direction: Array
    gradient: Array | None = None
    momentum: Array | None = None
    factor: Array | None = None
    """What the direction is still to be multiplied by."""
    live: Any = None
    """If false, the leaf has no gradient after all: its state stays, and its direction is 0."""

    def settled(self, dtype: Any) -> Array:
        """The direction with `factor` and `live` applied."""
        x = self.direction
        if self.factor is not None:
            x = cast(x, compute_dtype(dtype)) * cast(self.factor, compute_dtype(dtype))
        return cast(x if self.live is None else jnp.where(self.live, x, 0), dtype)


class Rule(NamedTuple):
    """A stage as one group of leaves takes it."""

    definition: Definition
    axes: MatrixAxes | None
    bounds_gradient: bool
    reduces: bool


class Shared(NamedTuple):
    """The values that a rule is given for all of its leaves."""

    settings: dict[str, Any]
    step: Array
    gate: Array | None
    key: Array | None


class LeafInput(NamedTuple):
    """The arrays of one leaf. The lists have an entry for each of its rules."""

    signal: Signal
    param: Array | None
    exact: Array | None
    stored: Sequence[dict[str, Any]]
    extra: Sequence[dict[str, Any]]
    salt: Any


class MissingParamsError(InputError):
    def __init__(self, stage: str) -> None:
        super().__init__(
            f"{stage} needs the params, but they are None. Call update(grads, state, params)."
        )


@dataclasses.dataclass(frozen=True)
class Leaf:
    """What a rule is told about one leaf. Arrays are at least float32."""

    direction: Array
    """The result of the stages so far."""
    gradient: Array
    """The direction as it entered the first momentum stage; before that, the direction itself."""
    momentum: Array
    """The uncorrected average of the last momentum stage; without one, the direction."""
    count: Array
    """The number of updates before this one."""
    has_gradient: Any
    """For a rule with `every_step`: if this is false, the direction is 0 and the leaf stays put."""
    axes: MatrixAxes | None
    """For a rule with `matrices`: which axes are the inputs and the outputs."""
    _name: str
    _input: LeafInput
    _key: Array | None
    _again: Callable[[], Array]
    _idle_axes: tuple[Any, ...]

    @property
    def param(self) -> Array:
        """The parameter."""
        if self._input.param is None:
            raise MissingParamsError(self._name)
        return widen(self._input.param)

    @property
    def exact_param(self) -> Array:
        """The parameter with the small steps that a narrow dtype cannot show yet."""
        param, kept = self._input.param, self._input.exact
        return self.param if param is None or kept is None else exact_weight(param, kept)

    @property
    def key(self) -> Array:
        """A random key that differs for each step, leaf and stage. It needs a `random_seed`."""
        if self._key is None:
            raise InputError(f"{self._name} asks for leaf.key. Pass random_seed= to lift.")
        shards = [lax.axis_index(axis) for axis in varying_axes(self.direction)]
        return functools.reduce(jax.random.fold_in, [self._input.salt, *shards], self._key)

    def as_matrices(self, x: Array, *, spread: bool = False) -> Array:
        """`x`, of the leaf's shape, as a stack of matrices: (..., inputs, outputs).

        With `spread`, devices that hold copies of the leaf each take a part of the stack.
        """
        x = as_matrices(x, self._matrix_axes())
        return share_out(x, self._idle_axes) if spread and x.ndim > 2 else x

    def from_matrices(self, matrices: Array) -> Array:
        """The inverse of `as_matrices`."""
        return as_leaf(matrices, self._matrix_axes(), self.direction)

    def direction_again(self) -> Array:
        """The direction, which on a CPU is computed a second time.

        A rule that reduces the direction and then rescales it should reduce this copy. Otherwise
        XLA writes the direction to a buffer the size of the leaf, which costs more.
        """
        return self._again()

    def _matrix_axes(self) -> MatrixAxes:
        if self.axes is None:
            raise InputError(f"{self._name} asks for matrices. Pass matrices=True to lift.")
        return self.axes


def multiply(leaf: Leaf, state: State, step_size: Array) -> Array:
    """The rule of `scale`, which the chain knows to be a mere factor."""
    return leaf.direction * cast(step_size, leaf.direction.dtype)


def both(a: Any, b: Any) -> Any:
    """Two gates as one, where `None` is a gate that is always open."""
    return b if a is None else a if b is None or a is b else a & b


def apply_rules(
    rules: Sequence[Rule],
    shared: Sequence[Shared],
    item: LeafInput,
    idle_axes: tuple[Any, ...] = (),
    replay: Sequence[dict[str, Any]] | None = None,
) -> tuple[Any, list[dict[str, Any]]]:
    """The signal after `rules`, and the state that each leaves. With `replay`, that is given.

    A rule that reduces the leaf comes alone, and its result takes the place of the signal.
    """
    dtype = compute_dtype((item.signal.direction if item.param is None else item.param).dtype)
    signal = item.signal._replace(direction=item.signal.settled(dtype), factor=None)
    written: list[dict[str, Any]] = []
    start, origin = 0, item.signal  # A replay begins after the last costly rule.

    def again(inputs: Any) -> Array:
        span, (states, param) = slice(start, len(written)), inputs
        stored, extra = item.stored[span], item.extra[span]
        rest = item._replace(signal=origin, param=param, stored=stored, extra=extra)
        return apply_rules(rules[span], shared[span], rest, replay=states)[0].direction

    for k, (rule, own) in enumerate(zip(rules, shared, strict=True)):
        definition, live = rule.definition, signal.live
        new_gate = own.gate if k == 0 or shared[k - 1].gate is None else None
        direction, gradient, alarm = _entering(rule, signal, new_gate)
        gate = own.gate if definition.every_step else both(own.gate, live)
        state = _open(rule, item.stored[k], direction, own.step, gate, replay and replay[k])
        leaf = Leaf(
            direction,
            gradient,
            direction if signal.momentum is None else signal.momentum,
            own.step,
            True if live is None else live,
            rule.axes,
            definition.function.__name__.strip("_"),
            item,
            own.key,
            functools.partial(_cpu.recomputed, direction, again, (written[start:], item.param)),
            idle_axes,
        )
        settings = jax.tree.map(lambda x: _in_precision(x, dtype), own.settings | item.extra[k])
        settings |= dict(definition.static_settings)
        with _promotion(dtype):
            result = definition.function(leaf, state, **settings)
        written.append(state._stored)
        if rule.reduces:
            jax.tree.map(require_whole, result)
            return result, written
        if getattr(result, "shape", None) != (shape := direction.shape):
            raise ValueError(f"{leaf._name} must return a direction of shape {shape}: {result!r}.")
        result = cast(result, dtype)
        signal = signal._replace(direction=result if alarm is None else result + alarm)
        if definition.momentum:
            momentum = getattr(state, definition.momentum)
            signal = signal._replace(gradient=leaf.gradient, momentum=momentum)
        if not definition.elementwise:
            start, origin = k + 1, signal
    return signal, written


def _entering(rule: Rule, signal: Signal, gate: Array | None) -> tuple[Array, Array, Array | None]:
    """The direction and the gradient that a rule is shown, and what to add to its result.

    Behind a shut gate it is shown zeros, so that no NaN reaches a meta-gradient. A gradient is cut
    off where its square would overflow, but an infinite one must not pass for that: it gives NaN.
    """
    gate = both(gate, signal.live) if rule.definition.every_step else gate
    direction = signal.direction if gate is None else jnp.where(gate, signal.direction, 0)
    if signal.gradient is not None or not rule.bounds_gradient:
        return direction, direction if signal.gradient is None else signal.gradient, None
    gradient, alarm = bounded(direction), 0 * direction
    if rule.definition.momentum:  # Its result does not read the gradient, and must stay so.
        return gradient + alarm, gradient, None
    return gradient, gradient, alarm


def _open(rule: Rule, stored: Any, like: Array, count: Array, gate: Any, replay: Any) -> State:
    storage = rule.definition.storage
    formats = {
        name: open_slot(name, slot, like, rule.axes, storage, stored[name])
        for name, slot in rule.definition.slots
    }
    gate = _cpu.open_gate(like, count) if gate is None and storage != "float32" else gate
    return leaf_state(stored, formats, count, gate, replay or None)


def _promotion(dtype: Any) -> Any:
    """Real settings may meet a complex leaf, which loses nothing, even under strict promotion."""
    return jax.numpy_dtype_promotion("standard") if dtype.kind == "c" else contextlib.nullcontext()


def _in_precision(x: Any, dtype: Any) -> Any:
    return cast(x, real_dtype(dtype)) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x
