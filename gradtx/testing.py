"""A check to run on your own transformation."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradtx._core.kinds import ends_in_step
from gradtx._core.pairs import chain_of, stages_of
from gradtx._core.stage import walk
from gradtx._core.updates import apply_updates
from gradtx._inputs.leaves import Tree
from gradtx._stages.clipping import global_norm

__all__ = ["check_transformation"]


@contextlib.contextmanager
def _claim(text: str) -> Iterator[None]:
    try:
        yield
    except (AssertionError, jax.errors.JAXTypeError) as error:
        raise AssertionError(f"{text}: {error}") from error


def _copy(tree: Tree) -> Tree:
    return jax.tree.map(jnp.array, tree)


def _noise(like: Tree, seed: int) -> Tree:
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(rng.standard_normal(x.shape), x.dtype), like)


def _check_steps(tx: Any, params: Tree, tolerance: float) -> None:
    state, compiled = tx.init(params), jax.jit(tx.update)
    with _claim("init is not pure"):
        chex.assert_trees_all_equal(state, tx.init(params))
    for seed in range(3):
        arguments = _noise(params, seed), state, params
        before = _copy(arguments)
        updates, new = tx.update(*arguments)
        with _claim("the results are not finite"):
            chex.assert_tree_all_finite(updates)
        with _claim("update is not pure"):
            chex.assert_trees_all_equal(arguments, before)
            chex.assert_trees_all_equal((updates, new), tx.update(*before))
        with _claim("the updates do not have the shapes and dtypes of the params"):
            chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
        with _claim("the state changes its structure, shapes or dtypes"):
            chex.assert_trees_all_equal_shapes_and_dtypes(_copy(new), before[1])
        with _claim("jit changes the result"):
            both = optax.tree.cast([updates, compiled(*arguments)[0]], complex)
            size = max(float(jnp.abs(x).max(initial=0)) for x in jax.tree.leaves(both))
            chex.assert_trees_all_close(*both, rtol=0, atol=tolerance * size)
        params, state = apply_updates(params, updates), new


def _loss_ratio(tx: Any, params: Tree, steps: int) -> float:
    """What a quadratic falls to, as a share of its start."""
    target = _noise(params, 10)

    def step(carry: Any, _: None) -> Any:
        params, state = carry
        updates, state = tx.update(optax.tree.sub(params, target), state, params)
        return (apply_updates(params, updates), state), None

    (final, _), _ = jax.lax.scan(step, (params, tx.init(params)), length=steps)
    before, after = (global_norm(optax.tree.sub(x, target)) for x in (params, final))
    return float(after / before) ** 2


def _check_kind(tx: Any, params: Tree, steps: int, is_step: bool) -> None:
    """A step points against a steady gradient, and an edited gradient along it."""

    def step(state: Any, _: None) -> Any:
        updates, state = tx.update(params, state, params)
        pairs = zip(
            *(jax.tree.leaves(optax.tree.cast(x, complex)) for x in (updates, params)), strict=True
        )
        return state, sum(jnp.vdot(a, b).real for a, b in pairs)

    slope = float(jax.lax.scan(step, tx.init(params), length=steps)[1].sum())
    if slope and is_step == (slope > 0):
        declared, found = ("a step", "along") if is_step else ("an edit of the gradient", "against")
        raise AssertionError(f"it is declared as {declared}, but points {found} the gradient.")


def check_transformation(
    tx: optax.GradientTransformation,
    params: Tree = None,
    *,
    descends: bool = True,
    steps: int = 200,
    tolerance: float = 1e-3,
    extra_args: dict[str, Any] | None = None,
) -> None:
    """Raises an `AssertionError` that names the first promise that `tx` breaks.

    It checks that `init` and `update` are pure, that `jit` changes nothing, that the state keeps
    its structure, shapes and dtypes, that updates are finite and have their parameter's dtype, that
    `tx` is of the kind that its stages declare, and that it descends a quadratic.

    Args:
        tx: Any `(init, update)` pair.
        params: A tree of float arrays. The default is a small layer, in float32 and in bfloat16.
        descends: Whether `tx` is a whole optimizer, which must lower the loss by 1%.
        steps: The number of steps that it has for that.
        tolerance: How far `jit` may move an update, as a share of the largest.
        extra_args: Keyword arguments for each `update`.
    """
    is_step, is_ours = ends_in_step(walk(stages_of(tx))), chain_of(tx)
    tx = optax.GradientTransformation(tx.init, functools.partial(tx.update, **extra_args or {}))
    if params is None:
        params = _noise(
            {"hidden": {"kernel": jnp.ones((6, 4), "f4"), "bias": jnp.ones(4, "f4")}}, 9
        )
        _check_steps(tx, params, tolerance)
        if is_step is not None or not is_ours:  # An undeclared chain refuses narrow weights.
            # Rounding can move a step on them by a whole unit in their last place.
            _check_steps(tx, optax.tree.cast(params, jnp.bfloat16), 1.0)
    else:
        _check_steps(tx, params, tolerance)
    if is_step is not None:
        _check_kind(tx, params, steps, is_step)
    if descends and not (ratio := _loss_ratio(tx, params, steps)) < 0.99:
        raise AssertionError(
            f"it does not descend: {steps} steps took a quadratic to {ratio:.4g} times its first "
            "value. For a stage without a learning rate, pass descends=False."
        )
