"""Hyperparameters that live in the state, where a training loop can change them."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, ParamSpec, get_args

import jax.numpy as jnp
import optax

from gradtx._core.lift import lift_tree
from gradtx._core.signals import Signals
from gradtx._core.state import State
from gradtx._core.transformation import Transformation
from gradtx._inputs.checks import InputError, is_real_scalar, is_traced

_P = ParamSpec("_P")
_KEYWORDS = inspect.Parameter.VAR_KEYWORD


class _Factory(NamedTuple):
    function: Callable[..., Any]
    static_arguments: tuple[tuple[str, Any], ...]
    scheduled: tuple[str, ...]


def _build(values: dict[str, Any], _factory: _Factory) -> Any:
    return _factory.function(**dict(_factory.static_arguments), **values)


def _first_values(values: dict[str, Any], **_: Any) -> dict[str, Any]:
    return values


def _inject_hyperparams(
    signals: Signals, state: State, values: dict[str, Any], _factory: _Factory
) -> Signals:
    if (held := state.hyperparams).keys() != values.keys():
        raise InputError(f"hyperparams must hold {sorted(values)}, not {sorted(held)}.")
    held = held | {name: values[name] for name in _factory.scheduled}
    state.hyperparams = {name: jnp.asarray(value, float) for name, value in held.items()}
    return signals.with_inner(_build(state.hyperparams, _factory))


def _is_numeric(name: str, value: Any, annotation: Any) -> bool:
    """Whether `value` is a number or a schedule, rather than a flag, a size or a mask function."""
    if callable(value):
        return not (isinstance(value, type) or name.endswith(("mask", "labels")))
    return is_real_scalar(value) and int not in (annotation, *get_args(annotation)[:1])


def inject_hyperparams(
    inner_factory: Callable[_P, optax.GradientTransformation], static_args: str | Iterable[str] = ()
) -> Callable[_P, Transformation]:
    """Wraps a factory so that its numeric arguments are kept in `state.hyperparams`.

    Change an entry there to change the next update, without compiling again. Schedules overwrite
    their entry at each step. To read the learning rate, `metrics` is enough.

    Args:
        inner_factory: A function that returns a transformation, such as `gradtx.adamw`.
        static_args: The names of arguments to leave out. Any other function counts as a schedule,
            unless its name ends in "mask" or "labels".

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
        parameters = signature.parameters
        given = {
            k: v for k, v in bound.arguments.items() if parameters[k].kind != _KEYWORDS
        } | kwargs
        values = {
            name: value if callable(value) or is_traced(value) else float(value)  # type: ignore[arg-type]
            for name, value in given.items()
            if name not in static
            and _is_numeric(name, value, getattr(parameters.get(name), "annotation", None))
        }
        others = tuple((name, value) for name, value in given.items() if name not in values)
        scheduled = tuple(name for name, value in values.items() if callable(value))
        return lift_tree(
            _inject_hyperparams,
            kind="gradient",
            build_inner=_build,
            scalars={"hyperparams": _first_values},
            values=values,
            _factory=_Factory(inner_factory, others, scheduled),
        )

    return build
