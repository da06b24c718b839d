"""Looking inside a transformation and its state."""

from typing import Any, TextIO

import jax
import jax.numpy as jnp
import optax
from jax import Array

from gradtx._core.checks import InputError, checked
from gradtx._core.leaves import Leaves, Tree, flatten, rebox, unbox
from gradtx._core.stage import ChainState, stage_states
from gradtx._core.transformation import assemble, pipeline_of, stages_of

_METRICS = {
    "last_rate": "learning_rate",
    "last_norm": "grad_norm",
    "skipped": "skipped_steps",
    "skipped_in_a_row": "skipped_in_a_row",
}


@checked
def metrics(state: Any) -> dict[str, Array]:
    """Scalars to log, read from the state at no cost. It works under `jit`, through any nesting.

    Returns:
        `step`, the number of real updates, and those of the following that the chain has:
        `learning_rate` of the last real update; `grad_norm`, as the first clip or guard saw it;
        `skipped_steps` and `skipped_in_a_row`. What a `partition` holds for a label comes as
        `learning_rate/label` and so on.

    Example:
        >>> tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.sgd(0.5))
        >>> _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> {name: value.item() for name, value in gradtx.metrics(state).items()}
        {'step': 1, 'grad_norm': 5.0, 'learning_rate': 0.5}
    """
    leaves = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, ChainState))
    chains = [x for x in leaves if isinstance(x, ChainState)]
    if not chains:
        raise InputError(f"found no gradtx state in this {type(state).__name__}.")
    stages = list(stage_states(state))
    # Real updates are counted by the chain that holds the learning rate, or else the innermost.
    counting = [chain for chain, _, kept in stages if "last_rate" in kept]
    counting += [kept["inner"] for _, _, kept in reversed(stages) if "inner" in kept]
    found = {"step": unbox((counting + chains)[0].count)}
    for _, key, kept in stages:
        for field in (field for field in _METRICS if field in kept):
            name, value = "/".join([_METRICS[field], *key.split("__", 1)[1:]]), unbox(kept[field])
            if field.startswith("skipped"):
                value = value + found.pop(name, 0)
            while field == "last_rate" and name in found:
                name += "'"
            found.setdefault(name, value)
    return found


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


_UNLISTED = (
    "add_decayed_weights",
    "scale_by_learning_rate",
    "scale",
    "inject_hyperparams",
    "limit_size",
)
