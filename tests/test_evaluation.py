"""Averaged weights, schedule-free evaluation, and Prodigy's estimate."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.helpers import random_tree, repeat, run, step


def test_average_is_the_bias_corrected_mean_of_the_weights(x64):
    start, series = random_tree(0, shapes=(3,)), random_tree(1, steps=20, shapes=(3,))
    tx = gradtx.average_params(gradtx.adam(0.1), 0.9)
    np.testing.assert_array_equal(gradtx.eval_params(tx.init(start), start), start)
    params, state, updates = run(tx, start, series)
    np.testing.assert_allclose(updates, run(gradtx.adam(0.1), start, series)[2])
    expected = np.average(start + np.cumsum(updates, 0), 0, 0.9 ** np.arange(20)[::-1])
    np.testing.assert_allclose(jax.jit(gradtx.eval_params)(state, params), expected)


def test_leaves_without_an_average_come_back_as_they_are():
    params = {"w": jnp.zeros(()), "frozen": jnp.ones(2), "ids": jnp.arange(2)}
    tx = gradtx.average_params(gradtx.freeze(gradtx.sgd(1), "frozen"), 0.5)
    final, state, _ = run(
        tx, params, {"w": jnp.array([-1.0, -3]), "frozen": jnp.ones((2, 2)), "ids": None}
    )
    chex.assert_trees_all_close(gradtx.eval_params(state, final), params | {"w": 3.0})


def test_schedule_free_evaluation_equals_optax(x64):
    start, series = random_tree(0), random_tree(1, steps=50)
    ours = run(gradtx.schedule_free_adamw(0.1), start, series)
    theirs = run(optax.contrib.schedule_free_adamw(0.1), start, series)
    expected = optax.contrib.schedule_free_eval_params(theirs[1], theirs[0])
    chex.assert_trees_all_close(gradtx.eval_params(ours[1], ours[0]), expected, atol=1e-6)


def test_prodigy_finds_its_step_size_on_bfloat16_weights():
    tx, start = gradtx.prodigy(), jnp.ones(4, jnp.bfloat16)

    def body(carry, _):
        return step(tx, *carry, carry[0] - 3)[:2], None

    (params, _), _ = jax.lax.scan(body, (start, tx.init(start)), length=200)
    np.testing.assert_allclose(np.float32(params), 3, atol=0.05)


def test_an_iterate_is_weighed_by_the_rate_that_made_it(x64):
    rate = gradtx.linear_schedule(0, 1, 1)
    params, state, _ = run(gradtx.schedule_free_adamw(rate), 0.0, jnp.ones(2))
    np.testing.assert_allclose(gradtx.eval_params(state, params), -1, rtol=1e-6)
    rates = np.minimum(np.arange(12) / 8, 1)
    params, state, _ = run(gradtx.schedule_free_adamw(1, 8), 0.0, jnp.ones(12))
    expected = np.average(-np.cumsum(rates), weights=rates**2)
    np.testing.assert_allclose(gradtx.eval_params(state, params), expected, rtol=1e-6)


ONES = {"a": jnp.ones(()), "b": jnp.ones(())}
AVERAGED = gradtx.average_params(gradtx.sgd(1e-3))


@pytest.mark.parametrize(
    "tx",
    [
        AVERAGED,
        gradtx.accumulate(AVERAGED, 2),
        gradtx.skip_nonfinite(gradtx.accumulate(gradtx.accumulate(AVERAGED, 2), 2)),
        gradtx.inject_hyperparams(lambda rate: gradtx.average_params(gradtx.sgd(rate)))(1e-3),
    ],
)
def test_a_leaf_without_gradients_is_its_own_average(tx):
    params, state, _ = run(tx, ONES, {"a": jnp.ones(1000), "b": None})
    assert gradtx.eval_params(state, params)["b"] == params["b"] == 1


def test_the_average_catches_up_with_a_leaf_that_is_frozen_on_resume():
    tx = gradtx.average_params(gradtx.sgd(0.1), 0.9)
    before, state, _ = run(tx, ONES, repeat(ONES, 10))
    params, state, _ = run(gradtx.freeze(tx, "b"), before, repeat(ONES, 200), state)
    assert params["b"] == before["b"]
    np.testing.assert_allclose(gradtx.eval_params(state, params)["b"], before["b"], atol=1e-6)


def test_schedule_free_weights_stand_still_without_a_gradient():
    tx = gradtx.schedule_free_adamw(0.1)
    params, state, _ = run(tx, ONES, repeat(ONES, 3))
    later = run(tx, params, {"a": jnp.ones(50), "b": None}, state)
    np.testing.assert_allclose(
        gradtx.eval_params(later[1], later[0])["b"], gradtx.eval_params(state, params)["b"], 1e-6
    )


def test_a_slow_average_follows_a_small_move():
    series = jnp.zeros(750_000).at[10_000].set(-0.004)
    params, state, _ = run(gradtx.average_params(gradtx.sgd(1), 0.99999), jnp.ones(()), series)
    np.testing.assert_allclose(gradtx.eval_params(state, params), 1.004, atol=2e-5)
    smooth = run(gradtx.ewa(0.99999), 0.0, 1 - jnp.cumsum(series))[2]
    np.testing.assert_allclose(smooth[-1], 1.004, atol=2e-5)


def test_evaluation_reads_through_optax_partitions():
    rules = {"x": gradtx.average_params(gradtx.sgd(1), 0.5), "y": optax.sgd(1)}
    tx = optax.multi_transform(rules, {"a": "x", "b": "y"})
    params, state, _ = run(tx, ONES, repeat(ONES, 2))
    chex.assert_trees_all_close(gradtx.eval_params(state, params), {"a": -2 / 3, "b": -1.0})


def test_an_average_that_is_shown_no_parameter_says_so():
    part = ONES | {"b": None}
    with pytest.raises(ValueError, match="average_params keeps state for 'b'"):
        AVERAGED.update(part, AVERAGED.init(ONES), part)
