"""Without jit, and under jit, scan, vmap and grad."""

import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.helpers import at, random_tree, run, step


def test_python_schedules_work_without_jit():
    tx = gradtx.sgd(lambda count: 1 if count < 2 else math.cos(count))
    state = tx.init(jnp.ones(1))
    for expected in [1, 1, math.cos(2), math.cos(3)]:
        update, state = tx.update(jnp.ones(1), state)
        np.testing.assert_allclose(update, -expected, rtol=1e-6)


def test_a_new_rate_without_jit_does_not_trace_again():
    traces = []

    def spy(leaf, state):
        traces.append(leaf.direction.shape)
        return leaf.direction

    for rate in (0.1, 0.2, 0.3):
        tx = gradtx.chain(gradtx.lift(spy), gradtx.sgd(rate))
        np.testing.assert_allclose(tx.update(jnp.ones(2), tx.init(jnp.ones(2)))[0], -rate)
    assert len(traces) == 1


@pytest.mark.parametrize("name", ["b1", "b2", "eps", "eps_root", "weight_decay"])
def test_any_hyperparameter_may_be_traced_or_scheduled(name):
    params, series = random_tree(0), random_tree(1, steps=5)

    def train(value):
        return run(gradtx.adamw(0.1, **{name: value}), params, series)[0]

    swept = jax.vmap(train)(jnp.array([0.0, 0.5]))
    chex.assert_trees_all_close(at(swept, 0), train(0), train(lambda _: 0.0), atol=1e-6)
    chex.assert_trees_all_close(at(swept, 1), train(np.float64(0.5)), atol=1e-6)


def test_update_can_be_jitted_while_a_hyperparameter_is_traced():
    def update(rate):
        tx = gradtx.sgd(rate)
        return jax.jit(tx.update)(jnp.ones(()), jax.jit(tx.init)(jnp.ones(())))[0]

    for rates in (jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])):
        np.testing.assert_array_equal(jax.vmap(update)(rates), -rates)


def test_meta_gradient_through_adam_on_a_relu_network_equals_finite_differences(x64):
    x, y = random_tree(0, shapes=[(16, 4), (16,)])
    start = random_tree(1, shapes={"w": (4, 8), "b": (8,), "v": (8,)})
    start["b"] = start["b"].at[:3].set(-100)  # These units are dead, so their gradients are 0.

    def loss(p):
        return jnp.mean((jax.nn.relu(x @ p["w"] + p["b"]) @ p["v"] - y) ** 2)

    @jax.jit
    def final_loss(settings):
        rate, b1, b2, limit = settings
        tx = gradtx.chain(gradtx.clip_by_global_norm(limit), gradtx.adam(rate, b1, b2))
        params, state = start, tx.init(start)
        for _ in range(3):
            params, state, _ = step(tx, params, state, jax.grad(loss)(params))
        return loss(params)

    point = jnp.array([0.01, 0.8, 0.9, 1.0])
    differences = [(final_loss(point + h) - final_loss(point - h)) / 2e-6 for h in 1e-6 * np.eye(4)]
    np.testing.assert_allclose(jax.grad(final_loss)(point), differences, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("size", [3, 20_000, 300_000])
def test_global_norm_has_a_zero_gradient_at_zero(size):
    np.testing.assert_array_equal(jax.grad(gradtx.global_norm)(jnp.zeros(size)), 0)
    np.testing.assert_allclose(jax.grad(gradtx.global_norm)(jnp.ones(size)), size**-0.5, rtol=1e-5)


def test_many_leaves_keep_their_own_state():
    shapes = [(3,), (2, 2)] * 30
    params, series = random_tree(0, shapes=shapes), random_tree(1, steps=3, shapes=shapes)
    together = run(gradtx.adam(0.1), params, series)[0]
    flat = run(
        gradtx.adam(0.1),
        jnp.hstack([p.ravel() for p in params]),
        jnp.hstack([g.reshape(3, -1) for g in series]),
    )[0]
    np.testing.assert_allclose(jnp.hstack([p.ravel() for p in together]), flat, atol=1e-6)
