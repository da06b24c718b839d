"""Tracing a function for hundreds of leaves at the cost of a few."""

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax

_BATCH = 24


def batches(keys: Iterable[Hashable]) -> list[list[int]]:
    """The positions of `keys`, in short lists whose keys are equal."""
    alike = collections.defaultdict(list)
    for position, key in enumerate(keys):
        alike[key].append(position)
    return [xs[k : k + _BATCH] for xs in alike.values() for k in range(0, len(xs), _BATCH)]


def map_shared(
    function: Callable[..., Any], calls: Sequence[Sequence[Any]], keys: Iterable[Hashable]
) -> list[Any]:
    """`function(*call)` for each call, where equal `keys` promise arguments of the same types.

    Such calls share one trace, and so do whole batches of them. XLA inlines it all again.
    """
    one = jax.jit(function)
    many = jax.jit(lambda batch: [one(*call) for call in batch])
    results: dict[int, Any] = {}
    for batch in batches(keys):
        chosen = [calls[position] for position in batch]
        done = many(chosen) if len(batch) == _BATCH else [one(*call) for call in chosen]
        results.update(zip(batch, done, strict=True))
    return [results[position] for position in range(len(calls))]
