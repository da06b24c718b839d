"""The table of what a transformation does to each leaf."""

from typing import Any, TextIO

import jax
import jax.numpy as jnp
import optax

from gradtx._core import ends
from gradtx._core.pairs import Chain, stages_of
from gradtx._core.plan import Plan
from gradtx._core.stage import Stage
from gradtx._inputs.checks import checked
from gradtx._inputs.leaves import Tree, flatten, rebox, unbox
from gradtx._routing.axes import matrix_shape

_UNLISTED = (
    "add_decayed_weights",
    "scale_by_learning_rate",
    "scale",
    "inject_hyperparams",
    "limit_size",
)


def _bytes(tree: Tree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _summary(stage: Stage, plan: Plan, leaf: int) -> str:
    """A word or two on what the stage does to that leaf."""
    name, found = stage.name.removeprefix("scale_by_"), plan.axes(stage, [leaf])
    if stage.name in _UNLISTED or leaf not in found:
        return ""
    if not (axes := found[leaf]):
        return name
    *stack, fan_in, fan_out = matrix_shape(plan.leaves.arrays[leaf].shape, axes)
    return f"{name} {''.join(f'{n} of ' for n in stack)}{fan_in}→{fan_out}"


def _decays(stages: list[Stage]) -> str:
    values = [stage.traced_settings.get("weight_decay") for stage in stages if not stage.inner]
    shown = [str(x) if isinstance(x, float) else "schedule" for x in values if x is not None]
    return ", ".join(shown) or "-"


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
    chain = Chain(stages_of(tx), "describe")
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
        plan, state = ends.plan_for(chain, tree), tx.init(tree)
        taken = {i: stages for stages, members in plan.groups for i in members}
        columns = plan.leaves.mirrors(state)
        for i, x in arrays.items():
            stages, size = taken.get(i, []), _bytes([column[i] for column in columns])
            rule = ", ".join(filter(None, (_summary(stage, plan, i) for stage in stages)))
            rule = rule or ("gradient" if i in taken else "frozen")
            shape = f"{x.dtype}[{','.join(map(str, x.shape))}]"
            label = next((f"{stage.label}: " for stage in stages if stage.label), "")
            rows.append([plan.leaves.paths[i], shape, label + rule, _decays(stages), f"{size:,}"])
        totals.update(state=_bytes(state), trained=sum(arrays[i].size for i in taken))

    jax.eval_shape(inspect, shapes)
    count = sum(jnp.size(x) if isinstance(x, float) else x.size for x in shapes.values())
    _print_table(rows, file)
    print(
        f"{count:,} parameters, {totals['trained']:,} trained. State: {totals['state']:,} bytes, "
        f"{totals['state'] / max(count, 1):.2f} per parameter.",
        file=file,
    )
