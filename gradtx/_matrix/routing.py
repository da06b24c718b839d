"""Deciding, from names and shapes, which leaves are hidden weight matrices and how they lie."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from gradtx._core.checks import InputError
from gradtx._core.leaves import Leaves, TreeDef, lineage, paths_of
from gradtx._core.masks import first_match
from gradtx._matrix.axes import MatrixAxes, fits, matrix_shape

Routing: TypeAlias = Mapping[str, str | MatrixAxes] | None
"""Path globs, each with "adamw", "matrix", "conv" or a `MatrixAxes`. The first match counts."""

Shape: TypeAlias = tuple[int, ...]
UNSETTLED = MatrixAxes((), ())


def _words(text: str) -> re.Pattern[str]:
    return re.compile(rf"\b({text.replace(' ', '|')})\b")


_VECTOR = _words(r"bias\w* b scale offset gain gamma beta")
_NORM = _words(r"\w*norm ln bn")
_EMBEDDING = _words(r"\w*embed\w* emb wte wpe tok tokens? pos position\w* cls vocab")
_HEAD = _words(r"head logits? classifier readout unembed\w*")
_TOP_HEAD = _words("out output final")
_INNER = _words("q k v qkv kv query key value wq wk wv attn attention up down gate router hidden")
_STACK = _words(r"layers blocks scan\w* stack\w* experts")
_CONV = _words(r"\w*conv\w*")
_FUSED = (1, 2, 3, 4)
"""The numbers of parts that a layer's output is cut into, for gates or attention."""
_WEIGHT_NAMES = ("kernel", "w", "weight")


def _split(name: str) -> str:
    """`name` as lowercase words: "LayerNorm_0" gives "layer norm 0"."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()


class _Weight(NamedTuple):
    path: str
    shape: Shape
    owner: str
    """The name of the class that holds the leaf, which says a lot under Equinox."""

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def layer(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def words(self) -> str:
        """The words in the names of the leaf and of its layer."""
        return _split(f"{self.layer.rpartition('/')[2]} {self.name} {self.owner}")

    @property
    def outputs_first(self) -> bool:
        """Equinox stores (out, in, *window); Flax and Haiku store (*window, in, out)."""
        return self.name.startswith("weight")

    @property
    def is_vector(self) -> bool:
        """Whether it is a bias or a gain, whatever its rank."""
        named = _VECTOR.search(_split(self.name)) and "lora" not in self.words
        by_layer = self.name == "weight" and _NORM.search(self.words)
        return bool(by_layer or (named and (self.name != "b" or self.layer)))


def _owners(treedef: TreeDef, owner: str = "") -> Iterator[str]:
    if (node := treedef.node_data()) is None:
        yield owner
    for child in treedef.children():
        yield from _owners(
            child, node[0].__name__ if node[0].__module__.startswith("equinox") else ""
        )


def _plain(weight: _Weight, stack: int, outputs: int = 1) -> MatrixAxes:
    """The axes of a layer after `stack` stacking axes."""
    core = range(stack, len(weight.shape))
    if weight.outputs_first:
        return MatrixAxes(core[outputs:], core[:outputs])
    return MatrixAxes(core[:-outputs], core[-outputs:])


class _Model:
    """The float leaves of a model, each read in the light of its neighbours."""

    def __init__(self, weights: list[_Weight]) -> None:
        self.shapes = {weight.path: weight.shape for weight in weights}
        self.under = collections.defaultdict(list)
        for weight in weights:
            for ancestor in lineage(weight.path)[1:]:
                self.under[ancestor].append(weight)
        self._stack_depths = {ancestor: self._stack_depth(ancestor) for ancestor in self.under}

    def _stack_depth(self, ancestor: str) -> tuple[int, bool]:
        """How many stacking axes the gains and biases under `ancestor` show, and if it has any."""
        weights = self.under[ancestor]
        ranks = [len(w.shape) for w in weights if w.is_vector and w.shape[-1:] != (1,)]
        depth = (
            max(min(ranks) - 1, 0)
            if ranks
            else int(bool(_STACK.search(_split(ancestor.rpartition("/")[2]))))
        )
        listed = any(re.match(r"/\D*\d+/", w.path[len(ancestor) :]) for w in weights) and not ranks
        shared = len({w.shape[:depth] for w in weights}) == 1
        deep = max(len(w.shape) for w in weights) >= depth + 2
        return depth if shared and deep and not listed else 0, bool(ranks)

    def _sibling(self, layer: str, *names: str) -> Shape | None:
        paths = (f"{layer}/{name}".lstrip("/") for name in names)
        return next((self.shapes[path] for path in paths if path in self.shapes), None)

    def _as_attention(self, weight: _Weight) -> MatrixAxes | None:
        """Flax gives the heads their own axis: (in, heads, size) and (heads, size, out)."""
        module, _, role = weight.layer.rpartition("/")
        query, out = (self._sibling(module, f"{name}/kernel") for name in ("query", "out"))
        if not (query and out and len(query) >= 3 and role in ("query", "key", "value", "out")):
            return None
        if out[:-1] != query[:-3] + query[-2:]:
            return None
        return _plain(weight, len(query) - 3, 1 if role == "out" else 2)

    def _by_bias(self, weight: _Weight) -> MatrixAxes | None:
        """A bias has the stacking and output axes of its weight, and none of the input axes."""
        shape, bias = weight.shape, self._sibling(weight.layer, "bias", "b")
        if not bias or len(bias) >= len(shape) or weight.name not in _WEIGHT_NAMES:
            return None
        readings = []
        for stack in range(len(bias)):
            rest = len(bias) - stack
            if weight.outputs_first and bias == shape[: stack + 1] + (1,) * (rest - 1):
                readings.append(_plain(weight, stack))
            elif not weight.outputs_first and bias == shape[:stack] + shape[-rest:]:
                readings.append(_plain(weight, stack, rest))
        return readings[0] if len(readings) == 1 else None

    def axes(self, weight: _Weight) -> MatrixAxes | None:
        """How the leaf lies as a matrix, or `None` if it is a bias, a gain or an embedding."""
        if len(weight.shape) < 2 or weight.is_vector or _EMBEDDING.search(weight.words):
            return None
        if found := self._as_attention(weight) or self._by_bias(weight):
            return found
        depths = [self._stack_depths[ancestor] for ancestor in lineage(weight.path)[1:]]
        stack = max((depth for depth, shown in depths if shown), default=0)
        if not stack and not _is_convolution(weight, 0, by_name=False):
            stack = max((depth for depth, _ in depths), default=0)
        rank = len(weight.shape) - stack
        if rank < 2:
            return None
        return _plain(weight, stack) if rank == 2 or _is_convolution(weight, stack) else UNSETTLED


def _is_convolution(weight: _Weight, stack: int, by_name: bool = True) -> bool:
    core = weight.shape[stack:]
    window = core[2:] if weight.outputs_first else core[:-2]
    square = len(window) > 1 and len(set(window) - {1}) <= 1 and max(window) <= 16
    return square or (by_name and len(window) <= 2 and bool(_CONV.search(weight.words)))


def _named_head(weight: _Weight, model: _Model) -> bool:
    parts = weight.path.removeprefix("params/").split("/")
    if _INNER.search(weight.words) and not _HEAD.search(weight.words):
        return False
    if _HEAD.search(weight.words.replace("multi head", "")):
        return True
    for ancestor in lineage(weight.layer)[1:-1]:
        # A small module may be the head. One that holds the whole network only bears the name.
        inside, everywhere = (
            sum(not w.is_vector and len(w.shape) > 1 for w in model.under[k])
            for k in (ancestor, "")
        )
        name = _split(ancestor.rpartition("/")[2]).replace("multi head", "")
        if _HEAD.search(name) and inside <= min(2, everywhere - 1):
            return True
    module = model.under[lineage(weight.layer)[1]] if weight.layer else []
    beside_inner = any(
        _INNER.search(w.words) and w.layer.count("/") == weight.layer.count("/") for w in module
    )
    return len(parts) == 2 and bool(_TOP_HEAD.search(weight.words)) and not beside_inner


def _unnamed_heads(fans: dict[_Weight, Shape], tables: Sequence[Shape]) -> list[_Weight]:
    """The output layers of a model that does not name them, told by the sizes that meet there."""
    stems = {w: re.sub(r"_?\d+", "", w.path) for w in fans}
    copies = collections.Counter((stems[w], w.shape) for w in fans)
    dense = [w for w in fans if len(w.shape) == 2 and w.layer and w.name in _WEIGHT_NAMES]
    taken = {fan[-2] for fan in fans.values()} | {table[-1] for table in tables}
    convolved = any(len(w.shape) > len(fan) for w, fan in fans.items())

    def could_be_head(weight: _Weight) -> bool:
        sources = {
            fan[-1] / parts for w, fan in fans.items() if w is not weight for parts in _FUSED
        }
        fed = convolved or fans[weight][-2] in sources
        return fed and copies[stems[weight], weight.shape] == 1 and not _INNER.search(weight.words)

    def leads_nowhere(fan_out: int) -> bool:
        vocabulary = fan_out not in taken and any(table[0] == fan_out for table in tables)
        return vocabulary or taken.isdisjoint(fan_out / parts for parts in _FUSED)

    heads = [w for w in dense if could_be_head(w) and leads_nowhere(fans[w][-1])]
    if heads or tables or len({stems[w] for w in dense}) != 1:
        return heads
    last = max(dense, key=lambda w: [int(n) for n in re.findall(r"\d+", w.path)])
    return [last] if could_be_head(last) else []


def _chosen(weight: _Weight, choice: Any) -> MatrixAxes | None:
    if choice == "adamw":
        return None
    rank = len(weight.shape)
    axes = (
        choice
        if isinstance(choice, MatrixAxes)
        else _plain(weight, 0 if choice == "conv" else max(rank - 2, 0))
    )
    if not fits(axes, rank):
        raise InputError(
            f"routing gives {choice!r} to {weight.path!r}, which has shape {weight.shape}. Name "
            "two or more different axes that it has, or narrow the glob."
        )
    return axes


@functools.lru_cache(maxsize=32)
def _route(
    treedef: TreeDef, shapes: tuple[Shape | None, ...], globs: Any
) -> tuple[MatrixAxes | None, ...]:
    paths = paths_of(treedef)
    leaves = [
        None if shape is None else _Weight(path, shape, owner)
        for path, shape, owner in zip(paths, shapes, _owners(treedef), strict=True)
    ]
    model = _Model(weights := [weight for weight in leaves if weight])
    found = {weight: model.axes(weight) for weight in weights}
    heads = [weight for weight in weights if found[weight] and _named_head(weight, model)]
    fans = {
        w: matrix_shape(w.shape, axes) for w, axes in found.items() if axes and axes != UNSETTLED
    }
    tables = [
        w.shape
        for w in weights
        if len(w.shape) == 2 and _EMBEDDING.search(w.words) and w.name != "kernel"
    ]
    vectors = [weight for weight, fan in fans.items() if min(fan[-2:]) <= 1 or 0 in fan]
    named = heads or any("unembed" in weight.words for weight in weights)
    found.update(dict.fromkeys([*vectors, *(heads if named else _unnamed_heads(fans, tables))]))
    choices = first_match(globs, paths)
    return tuple(
        weight and (found[weight] if choice is None else _chosen(weight, choice))
        for weight, choice in zip(leaves, choices, strict=True)
    )


@dataclasses.dataclass(frozen=True)
class Router:
    """Labels each leaf with whether it takes the matrix rule."""

    globs: tuple[tuple[str, str | MatrixAxes], ...] = ()

    @classmethod
    def of(cls, routing: Routing) -> "Router":
        def valid(glob: Any, choice: Any) -> bool:
            known = isinstance(choice, MatrixAxes) or choice in ("adamw", "matrix", "conv")
            return isinstance(glob, str) and known

        routing = {} if routing is None else routing
        if not isinstance(routing, Mapping) or not all(valid(*item) for item in routing.items()):
            raise InputError(
                "routing must be a dict from path globs to 'adamw', 'matrix', 'conv' or a "
                f"MatrixAxes, but is {routing!r}."
            )
        return cls(tuple(routing.items()))

    def axes(self, leaves: Leaves) -> tuple[MatrixAxes | None, ...]:
        """The axes of each hidden matrix, `UNSETTLED` if they are unclear, else `None`."""
        return _route(
            leaves.treedef, tuple(x if x is None else x.shape for x in leaves.arrays), self.globs
        )

    def evaluate(self, leaves: Leaves) -> tuple[bool, ...]:
        return tuple(axes is not None for axes in self.axes(leaves))

    def __repr__(self) -> str:
        return f"matrices({dict(self.globs) or ''})"


def unsettled(path: str, shape: Shape) -> InputError:
    return InputError(
        f"neither its name nor its shape {shape} says how {path!r} lies as a matrix. Pass "
        f"routing={{{path!r}: choice}}, with 'matrix' for a stack of matrices in the last two "
        "axes, 'conv' for a convolution, gradtx.MatrixAxes(inputs, outputs), or 'adamw'."
    )
