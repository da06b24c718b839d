"""The formats in which per-parameter moments are kept between steps.

Both narrow formats are float32 with the mantissa cut short, rounded stochastically so that changes
far below one step of the format still add up.
"""

import dataclasses
import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx import _cpu
from gradtx._precision.rounding import GOLDEN, bits_of, cast, compute_dtype, from_bits, real_dtype

STORAGES = ("float32", "bfloat16", "int8")
SMALL_LEAF = 4096
"""Leaves with fewer entries than this keep float32 state."""

Seed: TypeAlias = tuple[Any, int]
"""The step count, and a number that tells the slots of a leaf apart."""

_BLOCK = 16
_CUT = 20
"""The bits of a float32's mantissa that int8 storage drops. Three remain."""
_STRIDES = (0x6A09E667, 0xBB67AE85, 0x3C6EF373, 0xA54FF53B, 0x510E527F)


def _dither(like: Array, seed: Seed, bits: int) -> Array:
    """Uniform integers below 2**bits that depend on the step and the index alone.

    Each entry's values over time form a golden-ratio sequence, which fills the range more evenly
    than random ones do, so a slow drift is followed with less scatter.
    """
    noise = jnp.asarray(seed[0]).astype(jnp.uint32) * GOLDEN + np.uint32(seed[1])
    for axis in range(like.ndim):
        stride = np.uint32(_STRIDES[axis % len(_STRIDES)])
        noise += lax.broadcasted_iota(jnp.uint32, like.shape, like.ndim - 1 - axis) * stride
    return noise >> (32 - bits)


@jax.custom_jvp
def _constant(x: Array) -> Array:
    return x


@_constant.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise ValueError("narrow storage cannot be differentiated through. Pass storage='float32'.")


@dataclasses.dataclass(frozen=True)
class Format:
    """Keeps values as they are, in `dtype`."""

    dtype: Any
    packed = False

    def shapes(self, shape: tuple[int, ...]) -> Any:
        """The shapes and dtypes of what is stored for an array of `shape`."""
        return jax.ShapeDtypeStruct(shape, self.dtype)

    def encode(self, x: Array, seed: Seed) -> Any:
        """What to store for `x`."""
        return cast(x, self.dtype)

    def decode(self, stored: Any) -> Array:
        """The value of `stored`, in `dtype`."""
        return stored


class Keys(Format):
    """Random keys as their integers, which any checkpoint takes. `dtype` is their generator."""

    def encode(self, x: Array, seed: Seed) -> Any:
        return jax.random.key_data(x)

    def decode(self, stored: Any) -> Array:
        return jax.random.wrap_key_data(stored, impl=self.dtype)


class Bfloat16(Format):
    """The top half of each float32.

    It is typed as an integer because XLA widens bfloat16 on a CPU, and then copies the old state.
    The dict makes Orbax refuse a checkpoint in another format, rather than cast it.
    """

    packed = True

    def shapes(self, shape: tuple[int, ...]) -> Any:
        return {"bfloat16": jax.ShapeDtypeStruct(shape, jnp.uint16)}

    def encode(self, x: Array, seed: Seed) -> Any:
        x = _constant(x)
        top = jnp.where(jnp.isnan(x), np.uint32(0x7FC0), (bits_of(x) + _dither(x, seed, 16)) >> 16)
        return {"bfloat16": top.astype(jnp.uint16)}

    def decode(self, stored: Any) -> Array:
        return cast(from_bits(stored["bfloat16"].astype(jnp.uint32) << 16), self.dtype)


def block_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A box of 16 entries that divides `shape`, and leaves its axes as divisible as it can.

    A shard that holds whole boxes needs nothing from other devices. Boxes that keep off the last
    axis are the fastest on a CPU. If no box divides `shape`, a line along its longest axis serves.
    """
    block = [1] * len(shape)
    while math.prod(block) < _BLOCK:
        spare = [(n // b) & -(n // b) for n, b in zip(shape, block, strict=True)]
        roomy = max(spare[:-1], default=0) > 8
        axis = int(np.argmax(spare[:-1] if roomy else spare))
        if spare[axis] == 1:
            return tuple(_BLOCK if k == np.argmax(shape) else 1 for k in range(len(shape)))
        block[axis] *= 2
    return tuple(block)


@dataclasses.dataclass(frozen=True)
class Int8(Format):
    """One byte for each value, and one for the exponent of the largest in each block.

    A code counts eighths of a doubling, over 16 doublings below that exponent for signed values
    and 32 for squares. Below that range signed values become 0 and squares stay at its foot, so
    their ratio, the step, can only shrink.
    """

    squares: bool = False
    packed = True

    @property
    def _span(self) -> int:
        return 256 if self.squares else 128

    def shapes(self, shape: tuple[int, ...]) -> Any:
        grid = tuple(-(-n // b) for n, b in zip(shape, block_shape(shape), strict=True))
        return {
            "codes": jax.ShapeDtypeStruct(shape, jnp.uint8),
            "exponents": jax.ShapeDtypeStruct(grid, jnp.uint8),
        }

    def _foot(self, exponents: Array, shape: tuple[int, ...]) -> Array:
        """For each entry, the leading bits of the float32 that code 0 stands for."""
        block = block_shape(shape)
        boxes = [n for pair in zip(exponents.shape, block, strict=True) for n in pair]
        spread = lax.broadcast_in_dim(exponents, boxes, range(0, len(boxes), 2))
        spread = spread.reshape([n * b for n, b in zip(exponents.shape, block, strict=True)])
        return 8 * spread[tuple(map(slice, shape))].astype(jnp.uint32) - (self._span - 8)

    def encode(self, x: Array, seed: Seed) -> Any:
        bits, block = bits_of(_constant(x)), block_shape(x.shape)
        magnitude = bits & 0x7FFFFFFF
        exponents = _block_exponents(magnitude, block, self._span // 8 - 1)
        level, foot = (magnitude + _dither(x, seed, _CUT)) >> _CUT, self._foot(exponents, x.shape)
        codes = jnp.clip(level, foot, foot + (self._span - 1)) - foot
        codes = codes if self.squares else codes | (bits >> 31 << 7)
        return {"codes": codes.astype(jnp.uint8), "exponents": exponents}

    def decode(self, stored: Any) -> Array:
        codes = stored["codes"].astype(jnp.uint32)
        level = codes & (self._span - 1)
        bits = (level + self._foot(stored["exponents"], codes.shape)) << _CUT
        if not self.squares:
            bits = jnp.where(level == 0, 0, bits | (codes >> 7 << 31))
        return cast(from_bits(bits), self.dtype)


def _block_exponents(magnitude: Array, block: tuple[int, ...], least: int) -> Array:
    """The largest exponent in each block, even after rounding up, and no less than `least`."""
    own = jnp.minimum((magnitude + ((1 << _CUT) - 1)) >> 23, 255).astype(jnp.uint8)
    padded = jnp.pad(own, [(0, -n % b) for n, b in zip(magnitude.shape, block, strict=True)])
    boxes = padded.reshape(
        [k for n, b in zip(padded.shape, block, strict=True) for k in (n // b, b)]
    )
    return _cpu.largest(boxes, np.uint8(least), range(1, boxes.ndim, 2))


def format_for(param: Array, storage: str, squares: bool) -> Format:
    """The format of a moment of `param`. Small leaves and complex values are never packed."""
    dtype = compute_dtype(param.dtype)
    dtype = jnp.dtype(real_dtype(dtype) if squares else dtype)
    if storage == "float32" or param.size < SMALL_LEAF or dtype.kind == "c":
        return Format(dtype)
    return Bfloat16(dtype) if storage == "bfloat16" else Int8(dtype, squares)
