"""Finding a model's output layers, which do not take the matrix rule."""

import collections
import re
from collections.abc import Sequence

from gradtx._inputs.leaves import lineage
from gradtx._routing.axes import MatrixAxes
from gradtx._routing.layers import (
    EMBEDDING,
    WEIGHT_NAMES,
    Model,
    Shape,
    Weight,
    any_word,
    as_words,
    fans_of,
)

_HEAD = any_word(r"head logits? classifier readout unembed\w*")
_TOP_HEAD = any_word("out output final")
_INNER = any_word("q k v qkv kv query key value wq wk wv attn attention up down gate router hidden")
_FUSED = (1, 2, 3, 4)
"""The numbers of parts that a layer's output is cut into, for gates or attention."""


def _named_head(weight: Weight, model: Model) -> bool:
    parts = weight.path.removeprefix("params/").split("/")
    if _INNER.search(weight.words) and not _HEAD.search(weight.words):
        return False
    if _HEAD.search(weight.words.replace("multi head", "")):
        return True
    for ancestor in lineage(weight.layer)[1:-1]:
        name = as_words(ancestor.rpartition("/")[2]).replace("multi head", "")
        # A small module may be the head. One that holds the whole network only bears the name.
        if _HEAD.search(name) and model.matrices[ancestor] <= min(2, model.matrices[""] - 1):
            return True
    if len(parts) != 2 or not _TOP_HEAD.search(weight.words):
        return False
    return not any(
        _INNER.search(w.words) and w.layer.count("/") == weight.layer.count("/")
        for w in model.under[lineage(weight.layer)[1]]
    )


def _unnamed_heads(fans: dict[Weight, Shape], tables: Sequence[Shape]) -> list[Weight]:
    """The output layers of a model that does not name them, told by the sizes that meet there."""
    stems = {w: re.sub(r"_?\d+", "", w.path) for w in fans}
    copies = collections.Counter((stems[w], w.shape) for w in fans)
    dense = [w for w in fans if len(w.shape) == 2 and w.layer and w.name in WEIGHT_NAMES]
    taken = {fan[-2] for fan in fans.values()} | {table[-1] for table in tables}
    convolved = any(len(w.shape) > len(fan) for w, fan in fans.items())
    sources = collections.Counter(fan[-1] / parts for fan in fans.values() for parts in _FUSED)

    def could_be_head(weight: Weight) -> bool:
        fan_in, fan_out = fans[weight][-2:]
        fed = convolved or sources[fan_in] > sum(fan_out / parts == fan_in for parts in _FUSED)
        return fed and copies[stems[weight], weight.shape] == 1 and not _INNER.search(weight.words)

    def leads_nowhere(fan_out: int) -> bool:
        vocabulary = fan_out not in taken and any(table[0] == fan_out for table in tables)
        return vocabulary or taken.isdisjoint(fan_out / parts for parts in _FUSED)

    heads = [w for w in dense if could_be_head(w) and leads_nowhere(fans[w][-1])]
    if heads or tables or len({stems[w] for w in dense}) != 1:
        return heads
    last = max(dense, key=lambda w: [int(n) for n in re.findall(r"\d+", w.path)])
    return [last] if could_be_head(last) else []


def output_heads(model: Model, found: dict[Weight, MatrixAxes | None]) -> list[Weight]:
    """The output layers among the weights that lie as `found` says."""
    heads = [weight for weight, axes in found.items() if axes and _named_head(weight, model)]
    if heads or any("unembed" in weight.words for weight in found):
        return heads
    tables = [
        w.shape
        for w in found
        if len(w.shape) == 2 and EMBEDDING.search(w.words) and w.name != "kernel"
    ]
    return _unnamed_heads(fans_of(found), tables)
