"""The state that a stage declares, and its view of that state."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from gradtx._compute.sharding import boxed, partitioned, spec_for, zeros_like
from gradtx._inputs.checks import InputError
from gradtx._inputs.leaves import Leaves, bare
from gradtx._precision.rounding import cast, compute_dtype, is_inexact, widen
from gradtx._precision.storage import Format, Keys, format_for
from gradtx._routing.axes import MatrixAxes


@dataclasses.dataclass(frozen=True)
class Moment:
    """Declares state with one value for each entry of the parameter.

    It is sharded as the parameter is, and kept in the format that `storage` asks for.

    Args:
        squares: Whether it holds squared magnitudes, which are real and never negative.
        initial: The name of the setting that holds its first value, or "param" to start as a
            copy of the parameter. Without one it starts at 0. The rule is passed that setting too.
    """

    squares: bool = False
    initial: str | None = None


Slot: TypeAlias = Moment | Callable[..., Array | Moment | None]
"""A `Moment`, or a function from the parameter to a `Moment`, a first value or `None`."""


@dataclasses.dataclass(frozen=True)
class SlotFunction:
    """A slot's function with fixed last arguments. Unlike a `partial`, it compares by value."""

    function: Callable[..., Any]
    settings: tuple[Any, ...]

    def __call__(self, *leaf: Any) -> Any:
        return self.function(*leaf, *self.settings)


def salt_of(*names: str) -> int:
    """A number that tells leaves, stages and slots apart in their random draws."""
    return zlib.crc32("/".join(names).encode())


def _declared(slot: Slot, param: Array, axes: MatrixAxes | None) -> Any:
    first = slot if isinstance(slot, Moment) else slot(widen(param), *([axes] if axes else []))
    return jnp.array(first, jnp.result_type(first)) if isinstance(first, int | float) else first


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def first_value(
    slot: Slot, leaves: Leaves, i: int, axes: Any, storage: str, settings: Any, name: str
) -> Any:
    """What `slot` holds for leaf `i` before the first step."""
    param = leaves.arrays[i]
    declared = _declared(slot, param, axes)
    if _is_key(declared):  # Each leaf gets its own, as plain integers that any checkpoint takes.
        return jax.random.key_data(jax.random.fold_in(declared, salt_of(name, leaves.paths[i])))
    if not isinstance(declared, Moment):
        return jnp.copy(declared) if declared is param else declared
    value = param if declared.initial == "param" else settings.get(declared.initial)
    return stored_moment(declared, param, leaves.raw[i], storage, value)


def stored_moment(moment: Moment, param: Array, box: Any, storage: str, value: Any) -> Any:
    """`value`, or zeros for `None`, as it is stored for a `param` that came in `box`."""
    layout = format_for(param, storage, moment.squares)
    first = zeros_like(param, layout.dtype)
    is_zero = value is None or (isinstance(value, float) and not value)
    first = first if is_zero else first + jnp.asarray(value, first.dtype)
    return boxed(box, _pack(layout, first) if layout.packed else first)


@jax.jit(static_argnums=0)
def _pack(layout: Format, x: Array) -> Any:
    def specs() -> Any:
        return jax.tree.map(lambda part: spec_for(part.shape, x), layout.shapes(x.shape))

    return partitioned(lambda x: layout.encode(x, (0, 0)), x, specs)(x)


def _type_name(x: Any) -> str:
    """The shape and type of an array. Floats of 32 bits and more can stand in for each other."""
    wide = x.dtype == compute_dtype(x.dtype)
    return f"{'complex' if x.dtype.kind == 'c' else 'float' if wide else x.dtype}{list(x.shape)}"


def open_slot(
    name: str, slot: Slot, param: Array, axes: Any, storage: str, stored: Any
) -> Format | None:
    """The format of `stored`, once it is seen to be what `init` makes for `param`."""
    found, expected = bare(stored), _declared(slot, param, axes)
    layout: Format | None = None
    if _is_key(expected):
        expected, layout = jax.random.key_data(expected), Keys(jax.random.key_impl(expected))
    elif isinstance(expected, Moment):
        wanted = format_for(param, storage, expected.squares)
        expected, layout = wanted.shapes(param.shape), wanted if wanted.packed else None
    if (got := jax.tree.map(_type_name, found)) != (keeps := jax.tree.map(_type_name, expected)):
        cause = (
            "Narrow storage is laid out by a leaf's shape, and inside shard_map that is the "
            "shard's. Call init and update both inside shard_map, or both outside."
            if storage != "float32" and jax.sharding.get_abstract_mesh().manual_axes
            else "It was made for another model, optimizer or storage format: use the "
            "settings that it was saved with."
        )
        raise InputError(
            f"the state for a leaf holds {got} as {name!r}, but this optimizer keeps {keeps}. "
            + cause
        )
    return layout or (None if found is None else Format(found.dtype))


def gated(gate: Array | None, new: Any, old: Any) -> Any:
    """`new` in the dtypes of `old`, or `old` while `gate` is shut."""

    def choose(old: Any, new: Any) -> Array:
        dtype, offered = jnp.result_type(old), jnp.result_type(new)
        # A training loop may have put an integer 0 in the place of a float.
        dtype = offered if is_inexact(offered) and not is_inexact(dtype) else dtype
        new = cast(new, dtype)
        return new if gate is None else jnp.where(gate, new, cast(old, dtype))

    return jax.tree.map(choose, old, new)


class State:
    """A stage's state, with an attribute for each declared name.

    A rule sees one leaf's state. `prepare` and a stage over the tree see the scalars.

    Assign to an attribute to store a value. Reading it back gives the value as it was stored, so
    the step is formed from the new state and XLA can update that state in place.
    """

    def __init__(self, stored: dict[str, Any], read: Any, write: Any) -> None:
        self.__dict__.update(_stored=dict(stored), _read=read, _write=write)

    def __getattr__(self, name: str) -> Any:
        return self._read(name, self._entry(name))

    def __setattr__(self, name: str, value: Any) -> None:
        self._stored[name] = self._write(name, self._entry(name), value)

    def _entry(self, name: str) -> Any:
        if name not in (stored := self.__dict__["_stored"]):
            raise AttributeError(f"the stage declares no state {name!r}, only {list(stored)}.")
        return stored[name]


def _check_shape(name: str, old: Any, value: Any) -> None:
    shape, given = (jax.tree.map(jnp.shape, x) for x in (old, value))
    if shape != given:
        raise ValueError(f"state.{name} has shape {shape}, but is given {given}.")


def scalar_state(stored: dict[str, Any]) -> State:
    def write(name: str, old: Any, value: Any) -> Any:
        _check_shape(name, old, value)
        return value

    return State(stored, lambda name, value: value, write)


def leaf_state(
    stored: dict[str, Any], formats: dict[str, Format | None], count: Array, gate: Any, replay: Any
) -> State:
    """Writes take effect only while `gate` is open. With `replay`, they store its entries."""

    def read(name: str, entry: Any) -> Any:
        layout = formats[name]
        return layout and layout.decode(bare(entry))

    def write(name: str, old: Any, value: Array) -> Any:
        if replay is not None:
            return replay[name]
        _check_shape(name, held := read(name, old), value)
        if is_inexact(value.dtype) and not is_inexact(held.dtype):
            raise ValueError(f"state.{name} is {held.dtype}, but is given {value.dtype}.")
        new = formats[name].encode(value, (count, salt_of(name)))  # type: ignore[union-attr]
        return jax.tree.unflatten(
            jax.tree.structure(old), jax.tree.leaves(gated(gate, new, bare(old)))
        )

    return State(stored, read, write)
