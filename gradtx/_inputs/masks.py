"""Choosing leaves by a tree of values, a function of the params, or path globs."""

import collections
import dataclasses
import fnmatch
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from gradtx._inputs.checks import InputError, is_traced
from gradtx._inputs.leaves import Leaves, Tree, by_path, lineage, listing

Mask: TypeAlias = Any
"""A boolean tree, a function from the params to one, or one or more path globs."""

_Pairs: TypeAlias = tuple[tuple[str, Any], ...]


@functools.lru_cache(maxsize=256)
def first_match(globs: _Pairs, paths: tuple[str, ...], default: Any = None) -> tuple[Any, ...]:
    """For each path, the value of the first glob that names it or a subtree that holds it."""
    under = collections.defaultdict(list)
    for i, path in enumerate(paths):
        for name in (name for name in lineage(path) if name or not path):
            under[name].append(i)
            under[f"/{name}"].append(i)
    values: dict[int, Any] = {}
    for glob, value in globs:
        pattern = re.compile(fnmatch.translate(glob))
        found = [i for name in filter(pattern.match, under) for i in under[name]]
        if paths and not found:
            raise InputError(
                f"the glob {glob!r} matches no leaf. Paths look like {listing(paths)}; "
                "'*' matches any text, slashes included."
            )
        values = dict.fromkeys(found, value) | values
    return tuple(values.get(i, default) for i in range(len(paths)))


@functools.lru_cache(maxsize=256)
def _spread(pairs: _Pairs, paths: tuple[str, ...]) -> tuple[Any, ...]:
    """For each path, the value at that path or at its nearest ancestor."""
    values = dict(pairs)
    sources = [next((name for name in lineage(path) if name in values), None) for path in paths]
    used = set(sources)
    if paths and (extra := [k for k, v in pairs if v is not None and k not in used]):
        raise InputError(
            f"the mask or labels name {listing(extra)}, which the params do not have. "
            f"Their paths look like {listing(paths)}."
        )
    return tuple(None if source is None else values[source] for source in sources)


def _is_function(spec: Any) -> bool:
    # An Equinox module is callable too, but its leaves are the values of the mask.
    leaves = jax.tree.leaves(spec)
    is_tree = bool(leaves) and leaves[0] is not spec and not hasattr(spec, "func")
    return callable(spec) and not is_tree


def _pairs(tree: Tree, boolean: bool) -> _Pairs:
    pairs = []
    for path, value in by_path(tree).items():
        if isinstance(value, jax.Array | np.ndarray | np.generic) and not is_traced(value):
            value = value.item() if value.shape == () else value
        if not (value is None or isinstance(value, int if boolean else str | int)):
            wanted = "True or False" if boolean else "a string or an integer"
            raise InputError(
                f"the {'mask' if boolean else 'label'} for {path!r} is {value!r}. "
                f"It must be {wanted}, one for the whole leaf, and known without tracing."
            )
        pairs.append((path, bool(value) if boolean and value is not None else value))
    return tuple(pairs)


@dataclasses.dataclass(frozen=True)
class Labels:
    """A hashable recipe that gives each leaf a value."""

    boolean: bool
    function: Callable[[Tree], Tree] | None = None
    globs: _Pairs = ()
    default: bool | None = None
    pairs: _Pairs = ()
    choices: tuple[Any, ...] = ()

    def __hash__(self) -> int:
        return hash((self.function, self.globs[:8], self.pairs[:8]))  # Quick for many labels.

    @classmethod
    def of(cls, spec: Any, choices: tuple[Any, ...] = ()) -> "Labels":
        """Reads a mask, or with `choices` a labelling that must use each of them and no other."""
        make = functools.partial(cls, boolean=not choices, choices=choices)
        if _is_function(spec):
            return make(function=spec)
        if choices and isinstance(spec, dict) and any("*" in str(key) for key in spec):
            return make(globs=tuple(spec.items()))
        globs = [spec] if isinstance(spec, str) else spec
        listed = isinstance(globs, list | tuple | set | frozenset) and len(globs) > 0
        if not choices and listed and all(isinstance(glob, str) for glob in globs):
            pairs = sorted((glob[:1] != "!", glob.removeprefix("!")) for glob in globs)
            return make(globs=tuple((glob, keep) for keep, glob in pairs), default=not pairs[-1][0])
        return make(pairs=_pairs(spec, not choices))

    def evaluate(self, leaves: Leaves) -> tuple[Any, ...]:
        """The value of each leaf."""
        if not len(leaves):
            return ()
        if self.globs:
            values = first_match(self.globs, leaves.paths, self.default)
        elif self.function:
            with jax.ensure_compile_time_eval():
                tree = self.function(leaves.tree(dict(enumerate(leaves.arrays))))
            values = _spread(_pairs(tree, self.boolean), leaves.paths)
        else:
            values = _spread(self.pairs, leaves.paths)
        self._check(values, leaves)
        return values

    def _check(self, values: tuple[Any, ...], leaves: Leaves) -> None:
        for path, array, value in zip(leaves.paths, leaves.arrays, values, strict=True):
            if array is not None and value is None:
                what = "mask has no value" if self.boolean else "labels have no label"
                raise InputError(f"the {what} for {path!r}. Give every leaf one.")
            if array is not None and self.choices and value not in self.choices:
                raise InputError(
                    f"the label {value!r} of {path!r} has no transformation. "
                    f"The choices are {listing(self.choices, 20)}."
                )
        if unused := [choice for choice in self.choices if choice not in values]:
            raise InputError(
                f"no leaf has the label {listing(unused)}. Correct the labels, or remove it "
                "from the transformations."
            )

    def __repr__(self) -> str:
        if self.function:
            return getattr(self.function, "__name__", repr(self.function))
        if self.globs and self.boolean:
            return repr([glob if keep else f"!{glob}" for glob, keep in self.globs])
        return repr(dict(self.globs or self.pairs))


class Selection(NamedTuple):
    """The leaves to which `labels` gives `value`."""

    labels: Any
    value: Any = True
    is_mask: bool = False
    """Whether the other leaves are merely left out, rather than given stages of their own."""

    def __repr__(self) -> str:
        return repr(self.labels) if self.value is True else f"{self.labels!r} == {self.value!r}"


def selecting(mask: Mask) -> tuple[Selection, ...]:
    """The selections of a stage that acts on `mask`, where `None` means every leaf."""
    return () if mask is None or mask is True else (Selection(Labels.of(mask), is_mask=True),)
