"""Hyperparameters that live in the state, where a training loop can change them."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, get_args

import jax
import jax.numpy as jnp
import optax

from gradtx._core.flow import Flow
from gradtx._core.plan import Plan
from gradtx._core.stage import Stage, value_at
from gradtx._core.transformation import Transformation, assemble, stages_of
from gradtx._inputs.checks import InputError, blame, is_real_scalar, is_traced

_P = ParamSpec("_P")


class Injected(Stage):
    """Builds its inner chain anew for each update, from the values in the state."""

    factory: Callable[..., Any]

    def init(self, plan: Plan) -> Any:
        return {"hyperparams": _values(self.numbers, jnp.int32(0)), "inner": plan.init(self.inner)}

    def update(self, flow: Flow, state: Any) -> Any:
        held = state["hyperparams"]
        if held.keys() != self.numbers.keys():
            raise InputError(f"hyperparams must hold {sorted(self.numbers)}, not {sorted(held)}.")
        schedules = {name: value for name, value in self.numbers.items() if callable(value)}
        values = _values(held | schedules, flow.count)
        stages = stages_of(self.factory(**dict(self.options), **values))
        inner = flow.run(
            [s.restricted(self.selections, self.label) for s in stages], state["inner"]
        )
        return {"hyperparams": flow.commit(values, _values(held, flow.count)), "inner": inner}


def _values(numbers: dict[str, Any], count: Any) -> dict[str, jax.Array]:
    return {name: jnp.array(value_at(value, count), float) for name, value in numbers.items()}


def _is_numeric(value: Any, annotation: Any) -> bool:
    """Whether `value` is a number or a schedule, rather than a flag, a size or a mask function."""
    if not callable(value):
        return is_real_scalar(value) and (annotation, *get_args(annotation)[:1]).count(int) == 0
    try:
        with jax.ensure_compile_time_eval():
            return not isinstance(value, type) and is_real_scalar(value(jnp.int32(0)))
    except Exception:  # It is a function of something other than the step.
        return False


def inject_hyperparams(
    inner_factory: Callable[_P, optax.GradientTransformation], static_args: str | Iterable[str] = ()
) -> Callable[_P, Transformation]:
    """Wraps a factory so that its numeric arguments are kept in `state.hyperparams`.

    Change an entry there to change the next update, without compiling again. Schedules overwrite
    their entry at each step. To read the learning rate, `metrics` is enough.

    Args:
        inner_factory: A function that returns a transformation, such as `gradtx.adamw`.
        static_args: The names of numeric arguments to leave out.

    Example:
        >>> tx = gradtx.inject_hyperparams(gradtx.sgd)(learning_rate=1.0)
        >>> state = tx.init(jnp.zeros(1))
        >>> state.hyperparams["learning_rate"] = 0.25
        >>> tx.update(jnp.ones(1), state)[0]
        Array([-0.25], dtype=float32)
    """
    signature = inspect.signature(inner_factory)
    static = {static_args} if isinstance(static_args, str) else set(static_args)
    if unknown := static - signature.parameters.keys():
        raise ValueError(
            f"inject_hyperparams: static_args names {sorted(unknown)}, which is no argument."
        )

    @functools.wraps(inner_factory)
    def build(*args: _P.args, **kwargs: _P.kwargs) -> Transformation:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        annotations = {name: p.annotation for name, p in signature.parameters.items()}
        given: dict[str, Any] = {
            k: v for k, v in bound.arguments.items() if k not in _variadic(signature)
        } | kwargs
        numbers: dict[str, Any] = {
            name: value if callable(value) or is_traced(value) else float(value)
            for name, value in given.items()
            if name not in static and _is_numeric(value, annotations.get(name))
        }
        options = {name: value for name, value in given.items() if name not in numbers}
        with jax.ensure_compile_time_eval():
            first = {name: value_at(value, jnp.int32(0)) for name, value in numbers.items()}
        inner = inner_factory(**options, **first)  # type: ignore[call-arg]
        with blame("inject_hyperparams"):
            stage = Injected(
                name="inject_hyperparams",
                numbers=numbers,
                options=tuple(options.items()),
                inner=stages_of(inner),
                factory=inner_factory,
            )
            return assemble([stage], stage.name)

    return build


def _variadic(signature: inspect.Signature) -> list[str]:
    return [name for name, p in signature.parameters.items() if p.kind is p.VAR_KEYWORD]
