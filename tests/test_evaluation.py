"""Averaged weights, schedule-free evaluation, and Prodigy's estimate."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from tests.helpers import random_tree, run, step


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
    ours = run(gradtx.schedule_free_adamw(0.1, 8), start, series)
    theirs = run(optax.contrib.schedule_free_adamw(0.1, 8), start, series)
    expected = optax.contrib.schedule_free_eval_params(theirs[1], theirs[0])
    # Optax forms the warm-up in float32.
    chex.assert_trees_all_close(gradtx.eval_params(ours[1], ours[0]), expected, atol=1e-6)


def test_prodigy_finds_its_step_size_on_bfloat16_weights():
    tx, start = gradtx.prodigy(), jnp.ones(4, jnp.bfloat16)

    def body(carry, _):
        return step(tx, *carry, carry[0] - 3)[:2], None

    (params, _), _ = jax.lax.scan(body, (start, tx.init(start)), length=200)
    np.testing.assert_allclose(np.float32(params), 3, atol=0.05)
