"""Asking about a surrounding `vmap`, which may be applied only after tracing."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap


@custom_vmap
def _survey(flag: Array) -> tuple[Array, Array]:
    return flag, jnp.asarray(False)


@_survey.def_vmap
def _survey_batch(size: int, batched: Any, flags: Array) -> Any:
    return (_survey(flags.any())[0], jnp.asarray(True)), (False, False)


def any_in_batch(flag: Array) -> Array:
    """Whether `flag` holds anywhere in the batch. A `cond` on this stays a branch under `vmap`."""
    return _survey(flag)[0]


def is_batched(flag: Array) -> Array:
    """Whether `vmap` maps over `flag`, as a constant that XLA folds."""
    return _survey(flag)[1]
