"""One leaf on its way through a sequence of per-array rules."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx._inputs.checks import InputError
from gradtx._lift.slots import Slot, State, open_slot
from gradtx._precision.rounding import cast, compute_dtype, real_dtype, widen


class Signal(NamedTuple):
    """What travels down a chain for one leaf. A momentum stage sets the next two fields."""

    direction: Array
    gradient: Array | None = None
    momentum: Array | None = None
    live: Array | None = None
    """If false, the leaf has no gradient after all: its state stays, and its direction is 0."""


class Kernel(NamedTuple):
    """The part of a rule that shapes the program. `lift` describes the fields."""

    function: Callable[..., Array]
    options: tuple[tuple[str, Any], ...] = ()
    slots: tuple[tuple[str, Slot], ...] = ()
    storage: str = "float32"
    momentum: str | None = None
    elementwise: bool = False
    heavy: bool = False
    """Whether it needs temporaries the size of the leaf, so that few leaves should run at once."""
    keeps_dtype: bool = False
    """For the last kernel alone: whether its result stays in the dtype that it is given."""


class Context(NamedTuple):
    """The scalars that a rule shares among its leaves."""

    numbers: dict[str, Any]
    step: Array
    gate: Array | None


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
    # The rest is for the rules of gradtx itself.
    _param: Array | None
    _name: str
    _replay: Callable[[], Array]
    _idle_axes: tuple[Any, ...]

    @property
    def param(self) -> Array:
        """The parameter."""
        if self._param is None:
            raise missing_params(self._name)
        return widen(self._param)

    def direction_again(self) -> Array:
        """The direction, computed a second time.

        A rule that reduces the direction and then rescales it should reduce this copy. Otherwise
        XLA writes the direction to a buffer the size of the leaf, which costs more.
        """
        return self._replay()


class MissingParamsError(InputError):
    pass


def missing_params(stage: str) -> InputError:
    message = f"{stage} needs the params, but they are None. Call update(grads, state, params)."
    return MissingParamsError(message)


class Outcome(NamedTuple):
    signal: Signal
    states: list[dict[str, Any]]
    heavy_result: Array | None
    """The direction as the last heavy kernel left it."""


def run_kernels(
    kernels: Sequence[Kernel],
    contexts: Sequence[Context],
    signal: Signal,
    param: Array | None,
    stored: Sequence[dict[str, Any]],
    replay: Sequence[dict[str, Any]] | None = None,
    idle: tuple[Any, ...] = (),
) -> Outcome:
    """Takes one leaf through `kernels`. With `replay`, those are the states that they store."""
    dtype = compute_dtype((signal.direction if param is None else param).dtype)
    signal = signal._replace(direction=cast(signal.direction, dtype))
    like = signal.direction
    written: list[dict[str, Any]] = []
    start, origin = 0, signal  # Where a replay begins: after the last costly rule.

    heavy_result = None

    def again() -> Array:
        span = slice(start, len(written))
        # The barrier keeps XLA from seeing that this is the same computation.
        states, copy = lax.optimization_barrier((written[span], param))
        replayed = run_kernels(kernels[span], contexts[span], origin, copy, stored[span], states)
        return replayed.signal.direction

    for k, (kernel, context) in enumerate(zip(kernels, contexts, strict=True)):
        formats = {
            name: open_slot(name, slot, like, kernel.storage, stored[k][name])
            for name, slot in kernel.slots
        }
        gate = both_gates(context.gate, signal.live)
        if gate is None and kernel.storage != "float32":
            # Always true. Without it XLA copies the old state, to encode it a second time.
            gate = context.step >= 0
        state = State(stored[k], formats, context.step, gate, replay[k] if replay else None)
        direction, gradient, momentum, live = signal
        gradient = direction if gradient is None else gradient
        momentum = direction if momentum is None else momentum
        name = kernel.function.__name__.strip("_")
        leaf = Leaf(direction, gradient, momentum, context.step, param, name, again, idle)
        numbers = jax.tree.map(lambda x: _as_scalar(x, dtype), context.numbers)
        result = kernel.function(leaf, state, **numbers, **dict(kernel.options))
        if getattr(result, "shape", None) != like.shape:
            raise ValueError(f"{name} must return a direction of shape {like.shape}: {result!r}.")
        result = result if live is None else jnp.where(live, result, 0)
        signal = signal._replace(direction=result if kernel.keeps_dtype else cast(result, dtype))
        if kernel.momentum:
            signal = signal._replace(gradient=gradient, momentum=getattr(state, kernel.momentum))
        written.append(state._stored)
        if not kernel.elementwise:
            start, origin = k + 1, signal
        heavy_result = signal.direction if kernel.heavy else heavy_result
    return Outcome(signal, written, heavy_result)


def both_gates(a: Any, b: Any) -> Any:
    """Two gates as one, where `None` is a gate that is always open."""
    return b if a is None else a if b is None else a & b


def _as_scalar(x: Any, dtype: Any) -> Any:
    return x if x.dtype == jnp.bool_ else cast(x, real_dtype(dtype))
