"""The formats in which per-parameter moments are kept between steps."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx._precision.rounding import cast, compute_dtype, real_dtype

STORAGES = ("float32",)


@dataclasses.dataclass(frozen=True)
class Format:
    """Keeps values as they are, in `dtype`."""

    dtype: Any
    packed = False

    def shapes(self, shape: tuple[int, ...]) -> Any:
        """The shapes and dtypes of what is stored for an array of `shape`."""
        return jax.ShapeDtypeStruct(shape, self.dtype)

    def encode(self, x: Array, seed: Any) -> Any:
        """What to store for `x`. `seed` drives any random rounding."""
        return cast(x, self.dtype)

    def decode(self, stored: Any) -> Array:
        return stored


def format_for(param: Array, storage: str, squares: bool) -> Format:
    """The format of a moment of `param`."""
    dtype = compute_dtype(param.dtype)
    return Format(jnp.dtype(real_dtype(dtype) if squares else dtype))
