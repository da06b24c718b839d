"""The table of what a transformation does to each leaf."""

from typing import Any, TextIO

import jax
import jax.numpy as jnp
import optax

from gradtx._core.transformation import assemble, pipeline_of, stages_of
from gradtx._inputs.checks import checked
from gradtx._inputs.leaves import Leaves, Tree, flatten, rebox, unbox

_UNLISTED = (
    "add_decayed_weights",
    "scale_by_learning_rate",
    "scale",
    "inject_hyperparams",
    "limit_size",
)


def _bytes(tree: Tree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _bytes_by_leaf(state: Any, leaves: Leaves) -> list[int]:
    """The size of each leaf's state, from every part of `state` that has the params' structure."""

    def entries(node: Any) -> list[Any] | None:
        try:
            return leaves.treedef.flatten_up_to(node)
        except (ValueError, TypeError):
            return None

    parts = jax.tree.leaves(state, is_leaf=lambda node: entries(node) is not None)
    columns = [column for part in parts if (column := entries(part))]
    return [_bytes([column[i] for column in columns]) for i in range(len(leaves))]


def _print_table(rows: list[list[str]], file: TextIO | None) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *words, number in rows:
        print(*map(str.ljust, words, widths), number.rjust(widths[-1]), sep="  ", file=file)


@checked
def describe(tx: optax.GradientTransformation, params: Tree, *, file: TextIO | None = None) -> None:
    """Prints each leaf's rule, weight decay and bytes of state.

    Args:
        tx: Any transformation.
        params: The params, or only their shapes, as `jax.eval_shape` gives them.
        file: Where to print, if not to standard output.

    Example:
        >>> params = {"kernel": jnp.ones((64, 10)), "bias": jnp.ones(10)}
        >>> gradtx.describe(gradtx.adamw(1e-3, weight_decay=0.1, mask="kernel"), params)
        leaf    shape           rule           decay  state bytes
        bias    float32[10]     momentum, rms  -               80
        kernel  float32[64,10]  momentum, rms  0.1          5,120
        650 parameters, 650 trained. State: 5,216 bytes, 8.02 per parameter.
    """
    pipeline = pipeline_of(assemble(stages_of(tx), "describe"))
    assert pipeline
    raw, treedef = flatten(params)
    shapes = {
        i: unbox(x) for i, x in enumerate(raw) if hasattr(unbox(x), "shape") or isinstance(x, float)
    }
    rows = [["leaf", "shape", "rule", "decay", "state bytes"]]
    totals: dict[str, int] = {}

    def inspect(arrays: dict[int, Any]) -> None:
        tree = treedef.unflatten(
            rebox(x, arrays[i]) if i in arrays else None for i, x in enumerate(raw)
        )
        plan, state = pipeline.plan(tree), pipeline.init(tree)
        routes = {i: route for route, members in plan.routes for i in members}
        sizes = _bytes_by_leaf(state, plan.leaves)
        for i, x in arrays.items():
            route = routes.get(i, [])
            decays = [
                s.numbers["weight_decay"]
                for s in route
                if "weight_decay" in s.numbers and not s.inner
            ]
            steps = [s.summary(plan, i) for s in route if s.name not in _UNLISTED]
            rule = ", ".join(filter(None, steps)) or ("gradient" if i in routes else "frozen")
            decay = ", ".join("schedule" if callable(d) else str(d) for d in decays) or "-"
            shape = f"{x.dtype}[{','.join(map(str, x.shape))}]"
            label = next((f"{s.label}: " for s in route if s.label), "")
            rows.append([plan.leaves.paths[i], shape, label + rule, decay, f"{sizes[i]:,}"])
        totals.update(state=_bytes(state), trained=sum(arrays[i].size for i in routes))

    jax.eval_shape(inspect, shapes)
    count = sum(jnp.size(x) if isinstance(x, float) else x.size for x in shapes.values())
    _print_table(rows, file)
    print(
        f"{count:,} parameters, {totals['trained']:,} trained. State: {totals['state']:,} bytes, "
        f"{totals['state'] / max(count, 1):.2f} per parameter.",
        file=file,
    )
