"""Reading, from names and shapes, what kind of layer each leaf belongs to and how it lies."""

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from gradtx._inputs.leaves import TreeDef, lineage
from gradtx._routing.axes import MatrixAxes, matrix_shape

Shape: TypeAlias = tuple[int, ...]
UNSETTLED = MatrixAxes((), ())


def any_word(text: str) -> re.Pattern[str]:
    return re.compile(rf"\b({text.replace(' ', '|')})\b")


_VECTOR = any_word(r"bias\w* b scale offset gain gamma beta")
_NORM = any_word(r"\w*norm ln bn")
EMBEDDING = any_word(r"\w*embed\w* emb wte wpe tok tokens? pos position\w* cls vocab")


_STACK = any_word(r"layers blocks scan\w* stack\w* experts")
_CONV = any_word(r"\w*conv\w*")


WEIGHT_NAMES = ("kernel", "w", "weight")


def as_words(name: str) -> str:
    """`name` as lowercase words: "LayerNorm_0" gives "layer norm 0"."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()


class Weight(NamedTuple):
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
        return as_words(f"{self.layer.rpartition('/')[2]} {self.name} {self.owner}")

    @property
    def outputs_first(self) -> bool:
        """Equinox stores (out, in, *window); Flax and Haiku store (*window, in, out)."""
        return self.name.startswith("weight")

    @property
    def is_vector(self) -> bool:
        """Whether it is a bias or a gain, whatever its rank."""
        named = _VECTOR.search(as_words(self.name)) and "lora" not in self.words
        by_layer = self.name == "weight" and _NORM.search(self.words)
        return bool(by_layer or (named and (self.name != "b" or self.layer)))


def owners(treedef: TreeDef, owner: str = "") -> Iterator[str]:
    if (node := treedef.node_data()) is None:
        yield owner
    for child in treedef.children():
        yield from owners(
            child, node[0].__name__ if node[0].__module__.startswith("equinox") else ""
        )


def plain_axes(weight: Weight, stack: int, outputs: int = 1) -> MatrixAxes:
    """The axes of a layer after `stack` stacking axes."""
    core = range(stack, len(weight.shape))
    if weight.outputs_first:
        return MatrixAxes(core[outputs:], core[:outputs])
    return MatrixAxes(core[:-outputs], core[-outputs:])


class Model:
    """The float leaves of a model, each read in the light of its neighbours."""

    def __init__(self, weights: list[Weight]) -> None:
        self.shapes = {weight.path: weight.shape for weight in weights}
        self.under = collections.defaultdict(list)
        self.matrices = collections.Counter[str]()
        """How many weights under each ancestor are neither gains nor biases."""
        for weight in weights:
            ancestors = lineage(weight.path)[1:]
            for ancestor in ancestors:
                self.under[ancestor].append(weight)
            self.matrices.update(
                ancestors if len(weight.shape) > 1 and not weight.is_vector else ()
            )
        self._stack_depths = {ancestor: self._stack_depth(ancestor) for ancestor in self.under}

    def _stack_depth(self, ancestor: str) -> tuple[int, bool]:
        """How many stacking axes the gains and biases under `ancestor` show, and if it has any."""
        weights = self.under[ancestor]
        ranks = [len(w.shape) for w in weights if w.is_vector and w.shape[-1:] != (1,)]
        depth = (
            max(min(ranks) - 1, 0)
            if ranks
            else int(bool(_STACK.search(as_words(ancestor.rpartition("/")[2]))))
        )
        listed = any(re.match(r"/\D*\d+/", w.path[len(ancestor) :]) for w in weights) and not ranks
        shared = len({w.shape[:depth] for w in weights}) == 1
        deep = max(len(w.shape) for w in weights) >= depth + 2
        return depth if shared and deep and not listed else 0, bool(ranks)

    def _sibling(self, layer: str, *names: str) -> Shape | None:
        paths = (f"{layer}/{name}".lstrip("/") for name in names)
        return next((self.shapes[path] for path in paths if path in self.shapes), None)

    def _as_attention(self, weight: Weight) -> MatrixAxes | None:
        """Flax gives the heads their own axis: (in, heads, size) and (heads, size, out)."""
        module, _, role = weight.layer.rpartition("/")
        query, out = (self._sibling(module, f"{name}/kernel") for name in ("query", "out"))
        if not (query and out and len(query) >= 3 and role in ("query", "key", "value", "out")):
            return None
        if out[:-1] != query[:-3] + query[-2:]:
            return None
        return plain_axes(weight, len(query) - 3, 1 if role == "out" else 2)

    def _by_bias(self, weight: Weight) -> MatrixAxes | None:
        """A bias has the stacking and output axes of its weight, and none of the input axes."""
        shape, bias = weight.shape, self._sibling(weight.layer, "bias", "b")
        if not bias or len(bias) >= len(shape) or weight.name not in WEIGHT_NAMES:
            return None
        readings = []
        for stack in range(len(bias)):
            rest = len(bias) - stack
            if weight.outputs_first and bias == shape[: stack + 1] + (1,) * (rest - 1):
                readings.append(plain_axes(weight, stack))
            elif not weight.outputs_first and bias == shape[:stack] + shape[-rest:]:
                readings.append(plain_axes(weight, stack, rest))
        return readings[0] if len(readings) == 1 else None

    def axes(self, weight: Weight) -> MatrixAxes | None:
        """How the leaf lies as a matrix, or `None` if it is a bias, a gain or an embedding."""
        if len(weight.shape) < 2 or weight.is_vector or EMBEDDING.search(weight.words):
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
        return (
            plain_axes(weight, stack) if rank == 2 or _is_convolution(weight, stack) else UNSETTLED
        )


def _is_convolution(weight: Weight, stack: int, by_name: bool = True) -> bool:
    core = weight.shape[stack:]
    window = core[2:] if weight.outputs_first else core[:-2]
    square = len(window) > 1 and len(set(window) - {1}) <= 1 and max(window) <= 16
    return square or (by_name and len(window) <= 2 and bool(_CONV.search(weight.words)))


def fans_of(found: dict[Weight, MatrixAxes | None]) -> dict[Weight, Shape]:
    """The stacking axes, fan-in and fan-out of each weight whose axes are known."""
    return {
        w: matrix_shape(w.shape, axes) for w, axes in found.items() if axes and axes != UNSETTLED
    }
