"""The per-leaf state that a rule declares, and the rule's view of it."""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from gradtx._compute.sharding import always_divides, partitioned, spec_for, zeros_like
from gradtx._inputs.checks import InputError
from gradtx._inputs.leaves import is_box, rebox, unbox
from gradtx._precision.rounding import compute_dtype
from gradtx._precision.storage import Format, format_for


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


Slot: TypeAlias = Moment | Callable[[Array], Array | Moment | None]
"""A `Moment`, or a function from the parameter to a `Moment`, a first value or `None`."""


def declared(slot: Slot, param: Array) -> Any:
    return slot if isinstance(slot, Moment) else slot(param)


def first_moment(moment: Moment, param: Array, storage: str, value: Any = None) -> Any:
    """The stored form of `moment` before the first step."""
    layout = format_for(param, storage, moment.squares)
    zeros = zeros_like(param, layout.dtype)
    first = zeros if value is None else zeros + jnp.asarray(value, zeros.dtype)
    return _pack(layout, first) if layout.packed else first


@functools.partial(jax.jit, static_argnums=0)
def _pack(layout: Format, x: Array) -> Any:
    def specs() -> Any:
        return jax.tree.map(lambda part: spec_for(part.shape, x), layout.shapes(x.shape))

    return partitioned(lambda x: layout.encode(x, (0, 0)), x, specs)(x)


def boxed(box: Any, stored: Any) -> Any:
    """A stored moment, with its parameter's sharding metadata on each part that it suits."""
    if not is_box(box):
        return stored
    return jax.tree.map(
        lambda x: rebox(box, x) if always_divides(x.shape, unbox(box)) else x, stored
    )


def _kind(x: Any) -> str:
    """The shape and type of an array. Floats of 32 bits and more can stand in for each other."""
    wide = x.dtype == compute_dtype(x.dtype)
    return f"{'complex' if x.dtype.kind == 'c' else 'float' if wide else x.dtype}{list(x.shape)}"


def bare(stored: Any) -> Any:
    return jax.tree.map(unbox, stored, is_leaf=is_box)


def read_moment(stored: Any, param: Array) -> Array:
    """The value of a signed moment of `param` that is stored as float32 or bfloat16."""
    storage = "bfloat16" if isinstance(stored, dict) else "float32"
    return format_for(param, storage, squares=False).decode(bare(stored))


def open_slot(name: str, slot: Slot, param: Array, storage: str, stored: Any) -> Format | None:
    """The format of `stored`, once it is seen to be what `init` makes for `param`."""
    found = bare(stored)
    slot = declared(slot, param)
    layout = format_for(param, storage, slot.squares) if isinstance(slot, Moment) else None
    expected = layout.shapes(param.shape) if layout else slot
    if (got := jax.tree.map(_kind, found)) != (wanted := jax.tree.map(_kind, expected)):
        raise InputError(
            f"the state for a leaf holds {got} as {name!r}, but this optimizer keeps {wanted}. "
            "It was made for another model, optimizer or storage format: use the "
            "settings that it was saved with, or call init again."
        )
    if layout and layout.packed:
        return layout
    return None if found is None else Format(found.dtype)


class State:
    """A rule's state for one leaf, with an attribute for each declared name.

    Assign to an attribute to store a value. Reading it back gives the value as it was stored, so
    the step is formed from the new state and XLA can update that state in place.
    """

    def __init__(
        self,
        stored: dict[str, Any],
        formats: dict[str, Format | None],
        count: Any,
        gate: Any,
        replay: dict[str, Any] | None = None,
    ) -> None:
        self.__dict__.update(
            _stored=dict(stored), _formats=formats, _count=count, _gate=gate, _replay=replay
        )

    def __getattr__(self, name: str) -> Any:
        layout = self._format(name)
        return layout and layout.decode(bare(self._stored[name]))

    def __setattr__(self, name: str, value: Array) -> None:
        layout, old = self._format(name), self._stored.get(name)
        if self._replay is not None:
            self._stored[name] = self._replay[name]
            return
        if layout is None or value.shape != getattr(self, name).shape:
            shape = layout and getattr(self, name).shape
            raise ValueError(f"state.{name} has shape {shape}, but is given {value.shape}.")
        new = layout.encode(value, (self._count, zlib.crc32(name.encode())))
        if self._gate is not None:
            new = jax.tree.map(lambda a, b: jnp.where(self._gate, a, b), new, bare(old))
        self._stored[name] = jax.tree.unflatten(jax.tree.structure(old), jax.tree.leaves(new))

    def _format(self, name: str) -> Format | None:
        formats: dict[str, Format | None] = self.__dict__["_formats"]
        if name not in formats:
            raise AttributeError(f"the rule declares no state {name!r}, only {list(formats)}.")
        return formats[name]
