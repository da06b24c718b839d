"""Parameter trees as flat lists, with the same paths under every framework."""

import enum
import functools
from collections.abc import Container, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._inputs.checks import InputError
from gradtx._precision.rounding import is_inexact

Tree: TypeAlias = Any
TreeDef: TypeAlias = Any


@functools.cache
def _is_box_type(kind: type) -> bool:
    return hasattr(kind, "unbox") or hasattr(kind, "get_metadata")


def is_box(x: Any) -> bool:
    """Whether `x` is one array with Flax metadata: an NNX `Variable` or a Linen `Partitioned`."""
    return _is_box_type(type(x)) and len(jax.tree.leaves(x)) == 1  # type: ignore[arg-type]


def unbox(x: Any) -> Any:
    return jax.tree.leaves(x)[0] if is_box(x) else x


def rebox(box: Any, value: Any) -> Any:
    """`value` with the metadata of `box`, if that has any."""
    return jax.tree.map(lambda _: value, box) if is_box(box) else value


def bare(tree: Tree) -> Tree:
    return jax.tree.map(unbox, tree, is_leaf=is_box)


def flatten(tree: Tree) -> tuple[list[Any], TreeDef]:
    """Flattens `tree`, counting each box and each `None` as one leaf."""
    return jax.tree.flatten(tree, is_leaf=lambda x: x is None or is_box(x))


@functools.lru_cache(maxsize=64)
def paths_of(treedef: TreeDef) -> tuple[str, ...]:
    """The path of each leaf, such as `encoder/layers/0/kernel`."""
    numbered = jax.tree.leaves_with_path(treedef.unflatten(range(treedef.num_leaves)))
    return tuple(jax.tree_util.keystr(keys, simple=True, separator="/") for keys, _ in numbered)


def by_path(tree: Tree) -> dict[str, Any]:
    leaves, treedef = flatten(tree)
    return dict(zip(paths_of(treedef), map(unbox, leaves), strict=True))


def lineage(path: str) -> list[str]:
    """`path` and its ancestors, longest first, down to the root."""
    parts = path.split("/")
    return ["/".join(parts[:n]) for n in range(len(parts), -1, -1)]


def listing(paths: Iterable[str], most: int = 4) -> str:
    """The first few of `paths`, for an error message."""
    shown = [repr(path) for path in paths]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if shown[most:] else "")


def _is_float0(x: Any) -> bool:
    """Whether `x` is what JAX gives as the gradient of an integer."""
    return hasattr(x, "dtype") and x.dtype == jax.dtypes.float0


def _as_array(x: Any) -> Any:
    """`x` if it is an array or a number; `None` for anything else, such as a function."""
    if isinstance(x, jax.Array) and not isinstance(x, jax.Ref):
        return x
    x = unbox(x)
    if isinstance(x, jax.Ref):
        return x[...]
    if isinstance(x, jax.Array) or _is_float0(x):
        return x
    is_numeric = isinstance(x, np.ndarray | np.generic | int | float | complex)
    return jnp.asarray(x) if is_numeric else None


def _is_static(x: Any) -> bool:
    """Whether `x` is one of the things that models keep beside their weights."""
    return x is None or callable(x) or isinstance(x, str | bytes | enum.Enum | np.dtype)


def check_fit(subject: str, param: Any, array: Any, per_example: bool = False) -> None:
    """Refuses an `array` that cannot be added to `param`, or with `per_example` a batch of them."""
    is_batch = array.ndim > param.ndim and array.shape[1:] == param.shape
    if array.shape != param.shape and not (is_batch and per_example):
        remedy = (
            "Average per-example gradients over the batch first. For differential privacy, make "
            "the stage that aggregates them the first of the whole chain instead."
            if is_batch
            else "Differentiate with respect to these same params."
        )
        raise InputError(
            f"{subject} has shape {array.shape}, but the parameter has shape "
            f"{param.shape}. {remedy}"
        )
    lossy = jnp.iscomplexobj(array) and not jnp.iscomplexobj(param)
    if is_inexact(array.dtype) and (lossy or not is_inexact(param.dtype)):
        raise InputError(
            f"{subject} is {array.dtype}, but the parameter is {param.dtype} and cannot take such "
            f"a step. Make the parameter {array.dtype} to train it, or pass None in its place."
        )


class Leaves:
    """The leaves of a parameter tree. Everything else is matched to them by position."""

    def __init__(self, tree: Tree) -> None:
        self.raw, self.treedef = flatten(tree)
        self.arrays: list[Any] = [_as_array(x) for x in self.raw]

    def __len__(self) -> int:
        return len(self.raw)

    @functools.cached_property
    def paths(self) -> tuple[str, ...]:
        return paths_of(self.treedef)

    @functools.cached_property
    def floats(self) -> list[int]:
        """The leaves that can be trained."""
        return [i for i, x in enumerate(self.arrays) if x is not None and is_inexact(x.dtype)]

    def refuse_unknown(self, candidates: Iterable[int]) -> None:
        """Refuses those leaves that might hold weights, in a form that is not understood."""
        for i in candidates:
            if self.arrays[i] is None and not _is_static(x := unbox(self.raw[i])):
                raise InputError(
                    f"the leaf {self.paths[i]!r} is a {type(x).__name__}, which is neither an "
                    "array nor a registered pytree. Convert it, or put None in its place."
                )

    def fits(self, tree: Tree) -> bool:
        """Whether `tree` has the structure of the parameters, and that is more than one array."""
        return self.treedef.num_nodes > 1 and flatten(tree)[1] == self.treedef

    def mirrors(self, state: Any) -> list[list[Any]]:
        """The entries, by leaf, of each part of `state` that is laid out like the parameters."""

        def entries(node: Any) -> list[Any] | None:
            try:
                return self.treedef.flatten_up_to(node)
            except (ValueError, TypeError):
                return None

        parts = jax.tree.leaves(state, is_leaf=lambda node: entries(node) is not None)
        return [column for part in parts if (column := entries(part))]

    def tree(self, entries: dict[int, Any], *, boxed: bool = False) -> Tree:
        """A tree like the parameters, with `None` wherever `entries` has nothing."""
        if boxed:
            entries = {i: x if x is None else rebox(self.raw[i], x) for i, x in entries.items()}
        return self.treedef.unflatten(map(entries.get, range(len(self))))

    def split(self, tree: Tree, what: str) -> list[Any]:
        """What `tree` holds in the place of each leaf. A `None` stands for a whole subtree."""
        try:
            return list(self.treedef.flatten_up_to(tree))
        except (ValueError, TypeError):
            pass
        found = by_path(tree)
        empty = {path for path, x in found.items() if x is None}
        covered = [bool(empty.intersection(lineage(path))) for path in self.paths]
        if any(covered) and tree is not None:
            kept = [path for path, gone in zip(self.paths, covered, strict=True) if not gone]
            if set(kept) == found.keys() - empty:
                return [found.get(path) for path in self.paths]
        raise InputError(f"{what} does not match the params: {self._difference(found, tree)}")

    def match(self, tree: Tree, what: str, per_example: Container[int] = ()) -> list[Any]:
        """The gradient or update of each leaf, checked against it; `None` where there is none."""
        arrays = []
        for i, entry in enumerate(self.split(tree, f"the {what} tree")):
            param = self.arrays[i]
            if type(entry) is type(param) and getattr(entry, "aval", 0) is getattr(
                param, "aval", 1
            ):
                arrays.append(entry)  # The usual case, which is worth being quick.
                continue
            array = None if _is_float0(unbox(entry)) else _as_array(entry)
            if param is None:
                self.refuse_unknown([] if entry is None else [i])
                array = None
            elif array is not None:
                check_fit(f"the {what} for {self.paths[i]!r}", param, array, i in per_example)
            elif jax.tree.leaves(entry) and not _is_float0(unbox(entry)):
                raise InputError(f"the {what} for {self.paths[i]!r} is {entry!r}, not an array.")
            arrays.append(array)
        return arrays

    def _difference(self, found: Sequence[str] | dict[str, Any], tree: Tree) -> str:
        reached = {ancestor for path in found for ancestor in lineage(path)}
        if missing := [path for path in self.paths if path not in reached]:
            return f"it has nothing for {listing(missing)}. Build both from the same model."
        known = set(self.paths)
        if extra := [path for path in found if known.isdisjoint(lineage(path))]:
            return f"the params have no {listing(extra)}. Build both from the same model."
        return (
            f"the paths agree, but the containers differ ({type(tree).__name__} and "
            f"{type(self.tree({})).__name__} at the top). Use the same containers for both."
        )
