"""Argument checks, declared in signatures, and the errors that users see."""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ParamSpec, TypeAlias, TypeVar, get_args, get_origin

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gradtx._precision.storage import STORAGES

_P = ParamSpec("_P")
_R = TypeVar("_R")


class InputError(ValueError):
    """Bad input. The message gains the name of the public function on its way out."""

    function = ""

    def __str__(self) -> str:
        return f"{self.function}: {self.args[0]}" if self.function else self.args[0]


@contextlib.contextmanager
def blame(function: str) -> Iterator[None]:
    """Names `function` in any `InputError` from inside. The outermost name stays."""
    try:
        yield
    except InputError as error:
        error.function = function
        raise


def is_traced(x: Any) -> bool:
    """Whether the value of `x` is unknown until the compiled program runs."""
    return isinstance(x, jax.core.Tracer)


def is_real_scalar(value: Any) -> bool:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        kinds = (jnp.floating, jnp.integer)
        return value.shape == () and any(jnp.issubdtype(value.dtype, kind) for kind in kinds)
    return isinstance(value, int | float) and not isinstance(value, bool)


def value_at(hyperparameter: Any, count: Any) -> Any:
    """The value of a number or schedule at step `count`."""
    value = hyperparameter(count) if callable(hyperparameter) else hyperparameter
    if isinstance(value, int | float):
        return float(value)
    if not hasattr(value, "dtype") or value.shape != ():
        raise InputError(f"the schedule {hyperparameter!r} must return one number, not {value!r}.")
    return jnp.asarray(value, float)


@dataclasses.dataclass(frozen=True)
class Range:
    """Checks a hyperparameter. Known numbers come back as floats, so that they compare equal."""

    wanted: str
    low: float = -math.inf
    high: float = math.inf
    closed: bool = False
    schedulable: bool = True

    def __call__(self, name: str, value: Any) -> Any:
        if callable(value) and self.schedulable:
            for level in getattr(value, "levels", ()):
                self(f"each value of the schedule for {name}", level)
            return value
        if not is_real_scalar(value):
            remedy = f"Convert it with float({value!r})." if isinstance(value, str) else ""
            kinds = "a number or a schedule" if self.schedulable else "a number"
            raise InputError(f"{name} must be {kinds}, but is {value!r}. {remedy}".rstrip())
        if is_traced(value):
            return value
        number = float(value)
        inside = self.low <= number < self.high or (self.closed and number == self.high)
        if not inside or number == -math.inf:
            raise InputError(f"{name} must be {self.wanted}, but is {value}.")
        return number


@dataclasses.dataclass(frozen=True)
class Whole:
    """Checks a whole number that shapes the program, and so cannot be traced."""

    low: int

    def __call__(self, name: str, value: Any) -> int:
        known = is_real_scalar(value) and not is_traced(value)
        if not (known and float(value).is_integer() and value >= self.low):
            raise InputError(
                f"{name} must be a fixed whole number of at least {self.low}, but is {value!r}."
            )
        return int(value)


def _interval(name: str, value: Any) -> Any:
    return value if callable(value) or is_traced(value) else float(Whole(1)(name, value))


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_ | int):
        raise InputError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def _storage(name: str, value: Any) -> str:
    with contextlib.suppress(TypeError):
        if value is not None and jnp.dtype(value).name in STORAGES:
            return jnp.dtype(value).name
    raise InputError(f"{name} must be one of {', '.join(map(repr, STORAGES))}, but is {value!r}.")


Scalar: TypeAlias = float | np.number[Any] | np.ndarray[Any, Any] | jax.Array
Schedule: TypeAlias = Callable[[Any], Any]
Hyperparameter: TypeAlias = Scalar | Schedule

Finite = Annotated[Hyperparameter, Range("finite")]
NonNegative = Annotated[Hyperparameter, Range("finite and at least 0", 0)]
Positive = Annotated[Hyperparameter, Range("finite and above 0", math.ulp(0))]
AboveOne = Annotated[Hyperparameter, Range("finite and above 1", math.nextafter(1, 2))]
PositiveFraction = Annotated[Hyperparameter, Range("above 0 and below 1", math.ulp(0), 1)]
Limit = Annotated[Hyperparameter, Range("at least 0", 0, closed=True)]
Fraction = Annotated[Hyperparameter, Range("at least 0 and below 1", 0, 1)]
Value = Annotated[Scalar, Range("finite", schedulable=False)]
Length = Annotated[Scalar, Range("finite and at least 0", 0, schedulable=False)]
Count = Annotated[int, Whole(1)]
Interval = Annotated[Hyperparameter, _interval]
Flag = Annotated[bool, _flag]
Storage = Annotated[DTypeLike, _storage]

_DTYPE_ARGUMENTS = {"mu_dtype", "accumulator_dtype", "dtype_momentum", "state_dtype"}


def _check_for(annotation: Any) -> Callable[[str, Any], Any] | None:
    """The check in `Annotated[..., check]` or in `Annotated[..., check] | None`."""
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[1]
    options = get_args(annotation)
    if type(None) in options and (check := _check_for(options[0])):
        return lambda name, value: None if value is None else check(name, value)
    return None


def check_as(annotation: Any, name: str, value: Any) -> Any:
    """Checks `value` as an argument with that annotation would be."""
    return get_args(annotation)[1](name, value)


def checked(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Runs the checks in the annotations of `function` on each call, and takes the blame."""
    signature = inspect.signature(function)
    checks = {name: _check_for(p.annotation) for name, p in signature.parameters.items()}

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        for name in _DTYPE_ARGUMENTS.intersection(kwargs):
            raise TypeError(f"{function.__name__}: there is no {name}. Pass storage= instead.")
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{function.__name__}: {error}.") from None
        bound.apply_defaults()
        with blame(function.__name__):
            for name, value in bound.arguments.items():
                if check := checks[name]:
                    bound.arguments[name] = check(name, value)
            return function(*bound.args, **bound.kwargs)

    return wrapper
