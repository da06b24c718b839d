"""Optax's stages in our chains, and ours in its wrappers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.helpers import first_update, random_tree, run

MASK = {"hidden": {"kernel": True, "bias": False}, "gain": False}
WRAPPERS = {
    "chain": lambda make: optax.chain(optax.clip(0.5), make(0.1)),
    "named_chain": lambda make: optax.named_chain(("adam", make(0.1))),
    "MultiSteps": lambda make: optax.MultiSteps(make(0.1), 3),
    "apply_if_finite": lambda make: optax.apply_if_finite(make(0.1), 3),
    "masked": lambda make: optax.masked(make(0.1), MASK),
    "partition": lambda make: optax.partition({True: make(0.1), False: make(0.2)}, MASK),
    "inject_hyperparams": lambda make: optax.inject_hyperparams(make)(
        optax.linear_schedule(0.1, 0, 9)
    ),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_ours_inside_optax(lenient, wrap):
    params, series = random_tree(0), random_tree(1, steps=9)
    ours, theirs = (run(wrap(make), params, series)[0] for make in (gradtx.adamw, optax.adamw))
    chex.assert_trees_all_close(ours, theirs, atol=2e-5)


def test_optax_stages_before_and_after_momentum():
    params, series = random_tree(0), random_tree(1, steps=9)
    mixed = gradtx.chain(
        optax.clip(0.5),
        gradtx.scale_by_momentum(0.9, True),
        optax.scale(2.0),
        gradtx.scale_by_rms(bias_correction=True),
        optax.scale_by_learning_rate(0.05),
    )
    pure = optax.chain(optax.clip(0.5), optax.adam(0.1))
    chex.assert_trees_all_close(
        run(mixed, params, series)[0], run(pure, params, series)[0], atol=2e-5
    )


@pytest.mark.parametrize("outer", [gradtx.chain, optax.chain])
def test_extra_arguments_need_not_be_arrays(outer):
    def update(updates, state, params=None, *, mode, factor, **_):
        return (factor(updates) if mode == "on" else updates), state

    stage = optax.GradientTransformationExtraArgs(lambda _: (), update)
    tx = outer(optax.identity(), gradtx.chain(stage, optax.clip(9), gradtx.sgd(1)))
    result, _ = tx.update(jnp.ones(2), tx.init(jnp.ones(2)), mode="on", factor=lambda x: 3 * x)
    np.testing.assert_array_equal(result, -3)


def test_line_search_after_our_stage():
    def loss(x):
        return jnp.sum(50 * x**2)

    tx, x = gradtx.chain(gradtx.sgd(1.0), optax.scale_by_backtracking_linesearch(30)), jnp.ones(2)
    grad = jax.grad(loss)(x)
    update, _ = tx.update(grad, tx.init(x), x, value=loss(x), grad=grad, value_fn=loss)
    assert loss(x + update) < loss(x)


def test_an_optax_stage_sees_neither_integers_nor_missing_gradients():
    tx = gradtx.chain(optax.adamw(0.5, weight_decay=1.0))
    params = {"w": jnp.ones(1), "idle": {"w": jnp.ones(1)}, "ids": jnp.array([5, 7])}
    updates = first_update(tx, params, {"w": jnp.ones(1), "idle": None, "ids": jnp.array([1, 1])})
    expected = params | {"w": jnp.zeros(1)}
    chex.assert_trees_all_close(optax.apply_updates(params, updates), expected, atol=1e-5)


def test_optax_tree_tools_understand_the_state():
    tx, params = gradtx.adam(0.1), random_tree()
    _, state = tx.update(params, tx.init(params))
    assert optax.tree.get(state, "count") == 1
    chex.assert_trees_all_close(optax.tree.get(state, "mu"), optax.tree.scale(0.1, params))
    names = jax.tree.map(lambda x: f"rank {x.ndim}", params)
    mapped = optax.tree_map_params(
        tx, lambda _, name: name, state, names, transform_non_params=lambda _: None
    )
    assert jax.tree.leaves(mapped) == jax.tree.leaves(names) * 2


@pytest.mark.parametrize(
    "search", [None, optax.scale_by_backtracking_linesearch(20, store_grad=True)]
)
@pytest.mark.parametrize("reuses", [False, True])
def test_lbfgs_trains_the_leaves_that_are_not_frozen(search, reuses):
    def loss(p):
        return jnp.sum((p["a"] - 3 * p["b"]) ** 2)

    tx = gradtx.freeze(optax.lbfgs(**{"linesearch": search} if search else {}), "b")

    @jax.jit
    def advance(params, state):
        stored = optax.value_and_grad_from_state(loss)
        value, grad = stored(params, state=state) if reuses else jax.value_and_grad(loss)(params)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(params, updates), state

    params = {"a": jnp.ones(2), "b": jnp.ones(2)}
    carry = params, tx.init(params)
    for _ in range(4):
        carry = advance(*carry)
    chex.assert_trees_all_close(carry[0], params | {"a": jnp.full(2, 3.0)}, atol=1e-4)


def test_an_optax_stage_lets_a_leaf_be_frozen_on_resume():
    tx, params = gradtx.chain(optax.adam(0.1)), {"a": jnp.ones(2), "b": jnp.ones(2)}
    updates, _ = gradtx.freeze(tx, "b").update(params, tx.init(params), params)
    chex.assert_trees_all_close(updates, {"a": jnp.full(2, -0.1), "b": jnp.zeros(2)}, atol=1e-5)


def test_private_aggregation_takes_per_example_gradients():
    private = optax.contrib.differentially_private_aggregate(1.0, 0.5, 0)
    params, series = random_tree(0), random_tree(1, steps=8)
    ours, theirs = (
        first_update(x.chain(private, x.sgd(0.1)), params, series) for x in (gradtx, optax)
    )
    chex.assert_trees_all_close(ours, theirs)
    for wrong in (gradtx.chain(optax.sgd(1)), gradtx.accumulate(gradtx.chain(private), 2)):
        with pytest.raises(ValueError, match="make the stage that aggregates them the first"):
            first_update(wrong, params, series)


def test_lookahead_is_refused_with_its_remedy(lenient):
    params = optax.LookaheadParams.init_synced({"w": jnp.ones(2)})
    with pytest.raises(ValueError, match="Put it outermost"):
        first_update(gradtx.chain(optax.lookahead(gradtx.sgd(1), 1, 0.5)), params, params.fast)
    outermost = optax.lookahead(gradtx.chain(gradtx.clip(1), gradtx.sgd(1)), 1, 0.5)
    np.testing.assert_array_equal(first_update(outermost, params, params.fast).slow["w"], -0.5)
