"""The five rules against their definitions in float64 NumPy."""

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradtx
from tests.helpers import first_update, random_tree, run

G = np.random.default_rng(0).standard_normal((60, 5)) * np.logspace(-4, 2, 5)


def average(series, decay, corrected=False):
    """Each row is the weighted sum of the rows so far."""
    age = np.subtract.outer(*[np.arange(len(series))] * 2)
    weights = np.tril((1 - decay) * decay ** np.abs(age))
    return (weights / weights.sum(1, keepdims=True) if corrected else weights) @ series


V, S = average(G, 0.9), average(G**2, 0.999)
CASES = {
    "sgd": (gradtx.sgd(0.1), -0.1 * G),
    "heavy ball": (gradtx.sgd(0.1, momentum=0.9), -V),
    "ewa": (gradtx.ewa(), average(G, 0.9, True)),
    "uncorrected ewa": (gradtx.ewa(0.98, bias_correction=False), average(G, 0.98)),
    "sgd_momentum": (gradtx.sgd_momentum(0.1), -0.1 * V),
    "nesterov": (gradtx.sgd_momentum(0.1, nesterov=True), -0.1 * (0.9 * V + 0.1 * G)),
    "rmsprop": (gradtx.rmsprop(0.1), -0.1 * G / (np.sqrt(S) + 1e-8)),
    "eps_in_sqrt": (gradtx.rmsprop(0.1, eps_in_sqrt=True), -0.1 * G / np.sqrt(S + 1e-8)),
    "centered": (
        gradtx.rmsprop(0.1, centered=True),
        -0.1 * G / (np.sqrt(S - average(G, 0.999) ** 2) + 1e-8),
    ),
    "adam": (
        gradtx.adam(0.1),
        -0.1 * average(G, 0.9, True) / (np.sqrt(average(G**2, 0.999, True)) + 1e-8),
    ),
    "uncorrected adam": (gradtx.adam(0.1, bias_correction=False), -0.1 * V / (np.sqrt(S) + 1e-8)),
    "clip": (gradtx.clip(0.5), G.clip(-0.5, 0.5)),
    "clip_by_global_norm": (
        gradtx.clip_by_global_norm(50),
        G * np.minimum(1, 50 / np.linalg.norm(G, axis=1, keepdims=True)),
    ),
    "laprop": (
        gradtx.chain(gradtx.scale_by_rms(), gradtx.scale_by_momentum()),
        average(G / (np.sqrt(S) + 1e-8), 0.9),
    ),
}


@pytest.mark.parametrize(("tx", "expected"), CASES.values(), ids=CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 2e-6)])
def test_rule_follows_its_definition(x64, tx, expected, dtype, tolerance):
    _, _, updates = run(tx, jnp.zeros(5, dtype), jnp.asarray(G, dtype))
    size = np.abs(expected).max(0)
    np.testing.assert_allclose(np.float64(updates) / size, expected / size, atol=tolerance)


def test_adamw_decays_the_weights_outside_the_moments(x64):
    expected = np.ones(5)
    for adam_step in CASES["adam"][1]:
        expected = expected + adam_step - 0.1 * 0.3 * expected
    params, _, _ = run(gradtx.adamw(0.1, weight_decay=0.3), jnp.ones(5), G)
    np.testing.assert_allclose(params, expected, rtol=1e-11)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_three_stage_chain_is_exactly_uncorrected_adam(dtype):
    momentum, rms, rate = (
        gradtx.scale_by_momentum(0.9),
        gradtx.scale_by_rms(0.999),
        gradtx.scale(-0.01),
    )
    params, series = random_tree(0, dtype), random_tree(1, dtype, steps=30)
    expected = run(gradtx.adam(0.01, bias_correction=False), params, series)[2]
    chex.assert_trees_all_equal(run(gradtx.chain(momentum, rms, rate), params, series)[2], expected)
    nested = gradtx.chain(gradtx.chain(momentum), gradtx.chain(rms, gradtx.chain(rate)))
    assert nested == gradtx.chain(momentum, rms, rate)


def test_scaling_changes_the_measured_gradient_only_before_momentum(x64):
    double, momentum, rms = gradtx.scale(2), gradtx.scale_by_momentum(), gradtx.scale_by_rms(eps=0)
    before = run(gradtx.chain(double, momentum, rms), jnp.zeros(5), G)[2]
    after = run(gradtx.chain(momentum, double, rms), jnp.zeros(5), G)[2]
    np.testing.assert_allclose(before, V / np.sqrt(S))
    np.testing.assert_allclose(after, 2 * V / np.sqrt(S))


def test_ewa_takes_plain_integers():
    tx, smooth = gradtx.ewa(0.5), []
    state = tx.init(0)
    for value in [4, 7, 1]:
        result, state = tx.update(value, state)
        smooth.append(result)
    np.testing.assert_allclose(smooth, average(np.array([4, 7, 1]), 0.5, True), rtol=1e-6)


def test_bias_correction_stays_right_when_the_decay_changes():
    tx = gradtx.ewa(lambda step: 0.99 - 0.5 / (step.astype(float) + 1))
    np.testing.assert_allclose(run(tx, 0.0, jnp.full(50, 3.0))[2], 3.0, rtol=1e-6)


@given(st.floats(0, 1 - 1e-9), st.floats(1e-3, 1e6))
def test_first_adam_step_is_the_learning_rate_for_any_decay_and_gradient(decay, size):
    update = first_update(gradtx.adam(0.1, decay, decay), jnp.zeros(2), jnp.array([size, -size]))
    np.testing.assert_allclose(update, [-0.1, 0.1], rtol=2e-5)


@given(st.floats(-10, 36), st.floats(0.01, 100))
def test_clipping_bounds_the_norm_and_keeps_the_direction(exponent, limit):
    grads = {"a": jnp.full((3,), 10**exponent), "b": jnp.full((1, 1), -(10**exponent))}
    clipped = first_update(gradtx.clip_by_global_norm(limit), grads, grads)
    entry = min(10**exponent, limit / 2)
    if limit / 2 / 10**exponent > 1e-37:
        np.testing.assert_allclose([*clipped["a"], -clipped["b"][0, 0]], entry, rtol=1e-5)
    np.testing.assert_allclose(gradtx.global_norm(grads), 2 * 10**exponent, rtol=1e-5)


def test_cautious_keeps_the_entries_that_agree_with_the_gradient(x64):
    agree = V * G > 0
    expected = V * agree / np.maximum(agree.mean(1, keepdims=True), 1e-3)
    tx = gradtx.chain(gradtx.scale_by_momentum(), gradtx.cautious())
    np.testing.assert_allclose(run(tx, jnp.zeros(5), G)[2], expected)
    tiny = run(tx, jnp.zeros(5, "f4"), jnp.asarray(1e-25 * G, "f4"))[2]
    np.testing.assert_array_equal(tiny != 0, agree)


@pytest.mark.parametrize("shape", [(160, 130), (131, 137), (3, 128, 140)])
@pytest.mark.parametrize("name", ["lamb", "adafactor"])
def test_leaf_norms_on_large_leaves_equal_optax(lenient, x64, name, shape):
    params, series = random_tree(0, shapes=shape), random_tree(1, steps=5, shapes=shape)
    ours, theirs = (run(getattr(lib, name)(0.1), params, series)[0] for lib in (gradtx, optax))
    np.testing.assert_allclose(ours, theirs, atol=1e-10)
