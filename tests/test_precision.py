"""Narrow, wide and mixed dtypes, and the corners of floating point."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.helpers import first_update, random_tree, repeat, run, step
from tests.registry import each_optimizer

narrow = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def test_adam_on_bfloat16_keeps_its_step_size():
    tx, one = gradtx.adam(1.0), jnp.ones((), jnp.bfloat16)

    def body(state, _):
        return tx.update(one, state, one)[::-1]

    np.testing.assert_array_equal(jax.lax.scan(body, tx.init(one), length=3000)[1], -1)


@narrow
@pytest.mark.parametrize(
    "tx",
    [
        gradtx.sgd(1e-3),
        gradtx.adam(1e-3),
        gradtx.scale(-1e-3),
        gradtx.chain(gradtx.sgd(2e-3), gradtx.scale(0.5)),
        gradtx.chain(gradtx.clip(1), gradtx.scale(gradtx.constant_schedule(-1e-3))),
        gradtx.declare(optax.adam(1e-3), "step"),
        optax.chain(gradtx.clip_by_global_norm(2), gradtx.sgd(1e-3)),
    ],
)
def test_small_steps_reach_narrow_weights(tx, dtype):
    one = jnp.ones((), dtype)
    assert run(tx, one, repeat(one, 500))[0] == 0.5


@narrow
def test_small_steps_reach_narrow_weights_without_jit(dtype):
    tx, one = gradtx.sgd(1e-4), jnp.ones((), dtype)
    params, state = one, tx.init(one)
    for _ in range(100):
        params, state, _ = step(tx, params, state, one)
    assert params == dtype(0.99)


@narrow
def test_narrow_weights_follow_the_exact_sum_at_every_scale(dtype):
    size = np.logspace(-7, 2, 400)
    params = (random_tree(0, shapes=(400,)) * size).astype(dtype)
    series = random_tree(1, steps=200, shapes=(400,)) * size
    final, state, _ = run(gradtx.sgd(0.03), params, series)
    exact = np.float64(params) - 0.03 * np.float64(series).sum(0)
    np.testing.assert_allclose(state.exact / size, exact / size, atol=2e-3)
    assert (abs(np.float64(final) - exact) <= 2**-8 * abs(exact) + 2e-3 * size + 2**-25).all()


def test_weights_that_the_caller_changes_are_taken_as_they_stand():
    tx, one = gradtx.sgd(1e-3), jnp.ones((), jnp.bfloat16)
    _, state, _ = run(tx, 64 * one, repeat(one, 100))
    assert run(tx, one, repeat(one, 500), state)[0] == 0.5


def test_infinite_narrow_weights_stay_infinite():
    params = jnp.array([-jnp.inf, 1], jnp.bfloat16)
    np.testing.assert_array_equal(
        run(gradtx.sgd(0.25), params, jnp.ones((2, 2)))[0], [-np.inf, 0.5]
    )


@pytest.mark.parametrize(
    "stage",
    [
        gradtx.clip_by_global_norm(1),
        gradtx.declare(gradtx.scale(-1), "gradient"),
        gradtx.chain(gradtx.clip(1), gradtx.scale(gradtx.constant_schedule(1))),
        gradtx.chain(gradtx.clip(1), gradtx.declare(optax.clip(1), "gradient")),
        gradtx.chain(gradtx.scale(1), gradtx.ewa()),
    ],
)
def test_a_chain_that_only_edits_gradients_is_not_compensated(stage):
    params, grads = jnp.ones(2, jnp.bfloat16), jnp.full(2, 2.0**-12, jnp.bfloat16)
    update, state = stage.update(grads, stage.init(params))
    assert state.exact is None
    np.testing.assert_array_equal(abs(update), grads)


def test_float32_weights_pay_nothing_for_compensation():
    params = {"wide": jnp.ones(2), "narrow": jnp.ones(2, jnp.bfloat16)}
    assert gradtx.sgd(0.1).init(params).exact["wide"] is None
    assert gradtx.sgd(0.1).init(params["wide"]).exact is None


@each_optimizer
def test_bfloat16_weights_follow_the_float32_run(entry):
    tx, start, series = (
        entry.make(entry.rate / 50),
        random_tree(0, jnp.bfloat16),
        random_tree(1, steps=30),
    )
    _, state, updates = run(tx, start, series)  # The gradients are float32.
    chex.assert_trees_all_equal_dtypes(updates, start)
    assert {x.dtype.itemsize for x in jax.tree.leaves(state)} == {4}
    wide = run(tx, optax.tree.cast(start, jnp.float32), series)[0]
    chex.assert_trees_all_close(state.exact, wide, atol=3e-4)


@pytest.mark.parametrize("length", [2, 40_000, 300_000])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float16", 100), ("bfloat16", 2.0**100), ("float32", 1e30), ("float64", 1e200)],
)
def test_clipping_survives_squares_that_overflow(x64, dtype, size, length):
    grads = (jnp.zeros(length).at[:2].set(jnp.array([3.0, 4.0])) * size).astype(dtype)
    clipped = first_update(gradtx.clip_by_global_norm(1), grads, grads)
    assert clipped.dtype == dtype
    np.testing.assert_allclose(
        np.float64(clipped[:2]), [0.6, 0.8], rtol=4 * float(jnp.finfo(dtype).eps)
    )


@pytest.mark.parametrize("size", [4000, 16_000, 3_000_000])
def test_global_norm_of_many_equal_values_is_accurate(size):
    np.testing.assert_allclose(gradtx.global_norm(jnp.full(size, 0.1)), 0.1 * size**0.5, rtol=1e-5)


@pytest.mark.parametrize("limit", [0, 1, np.inf])
def test_clipping_zero_gives_zero(limit):
    zero = jnp.zeros(2)
    np.testing.assert_array_equal(first_update(gradtx.clip_by_global_norm(limit), zero, zero), 0)


def test_zero_over_zero_is_no_step():
    update = first_update(gradtx.adam(0.1, eps=0), jnp.ones(2), jnp.array([0.0, 2.0]))
    np.testing.assert_allclose(update, [0, -0.1], rtol=1e-6)


@pytest.mark.parametrize("bias_correction", [False, True])
def test_centered_variance_does_not_cancel(bias_correction):
    tx = gradtx.rmsprop(1, 0.9, centered=True, bias_correction=bias_correction)
    series = 1000 + random_tree(0, steps=400, shapes=(8,)) * jnp.array([0.1] * 4 + [0] * 4)
    updates = run(tx, jnp.zeros(8), series)[2]
    chex.assert_tree_all_finite(updates)
    weights = 0.1 * 0.9 ** np.arange(400)[::-1]
    noisy = np.float64(series[:, :4])
    deviation = np.sqrt(weights @ (noisy - weights @ noisy) ** 2)
    np.testing.assert_allclose(updates[-1, :4], -noisy[-1] / deviation, rtol=0.01)


def test_decay_near_one_keeps_its_digits():
    update = first_update(gradtx.ewa(1 - 1e-7, bias_correction=False), 0.0, 1.0)
    np.testing.assert_allclose(update, 1e-7, rtol=1e-6)


def test_each_leaf_keeps_its_own_dtype(x64):
    params = {name: jnp.ones(3, name) for name in ("float16", "float32", "float64", "complex64")}
    tx = gradtx.chain(gradtx.clip_by_global_norm(np.float64(1)), gradtx.adamw(jnp.float64(0.1)))
    updates, state = tx.update(params, tx.init(params), params)
    chex.assert_trees_all_equal_dtypes(updates, params)
    chex.assert_trees_all_equal_dtypes(state, tx.init(params))
    nu = {name: str(x.dtype) for name, x in optax.tree.get(state, "nu").items()}
    assert nu == {
        "float16": "float32",
        "float32": "float32",
        "float64": "float64",
        "complex64": "float32",
    }


def test_narrow_gradients_for_float32_weights_lose_nothing_without_params():
    tx = gradtx.sgd(1e-9)
    update, _ = tx.update(jnp.ones(2, jnp.float16), tx.init(jnp.ones(2)))
    np.testing.assert_allclose(update, -1e-9, rtol=1e-6)


@pytest.mark.parametrize(
    "tx",
    [
        gradtx.adam(1, b2=0.9),
        gradtx.adam(1, b2=0.9, storage="int8"),
        gradtx.adabelief(1, b2=0.9, eps=1),
        gradtx.rmsprop(1, 0.9),
        gradtx.adafactor(1, decay_rate=0.1, multiply_by_parameter_scale=False),
    ],
)
def test_an_entry_recovers_from_a_gradient_whose_square_overflows(tx):
    series = jnp.ones((1500, 128, 128)).at[0, 0, 0].set(1e20)
    updates = run(tx, series[1], series)[2]
    np.testing.assert_allclose(updates[-1], -1, rtol=0.3)
    assert abs(updates).max() < 200


@pytest.mark.parametrize("tx", [gradtx.adam(1), gradtx.rmsprop(1), gradtx.adafactor(1, 2)])
def test_an_infinite_gradient_does_not_pass_for_a_large_one(tx):
    assert jnp.isnan(first_update(tx, jnp.ones((2, 2)), jnp.eye(2).at[0, 0].set(jnp.inf))[0, 0])


@pytest.mark.parametrize("b2", [0.9, 0.999, 0.9999, 0.999999])
def test_radam_counts_its_degrees_of_freedom_without_cancelling(b2):
    t, beta = np.arange(1, 41, dtype=np.longdouble), np.longdouble(b2)
    limit = 2 / (1 - beta) - 1
    freedom = limit - 2 * t / np.expm1(-t * np.log1p(beta - 1))
    damping = (freedom - 4) * (freedom - 2) * limit / ((limit - 4) * (limit - 2) * freedom)
    expected = np.where(freedom >= 5, np.sqrt(abs(damping)), 1).astype(float)
    np.testing.assert_allclose(run(gradtx.radam(1, b2=b2), 0.0, jnp.ones(40))[2], -expected, 1e-4)


def test_float16_weights_stop_at_their_largest_value():
    weights = run(gradtx.sgd(1), jnp.float16([6e4, -6e4]), jnp.full((4, 2), -1e5))[0]
    np.testing.assert_array_equal(weights, 65504)


def test_float8_weights_are_refused_unless_frozen():
    params = {"base": jnp.full(2, 256, jnp.float8_e4m3fn), "lora": jnp.ones(2)}
    with pytest.raises(ValueError, match="'base', which is float8_e4m3fn, is too coarse"):
        gradtx.sgd(1).init(params)
    updates = first_update(gradtx.freeze(gradtx.sgd(1), "base"), params, params)
    np.testing.assert_array_equal(np.float32(gradtx.apply_updates(params, updates)["base"]), 256)


@pytest.mark.parametrize(
    "tx", [gradtx.cautious(), gradtx.adafactor(), gradtx.lamb(1, storage="int8")]
)
def test_a_leaf_may_have_more_entries_than_int32_counts(tx):
    leaf = jax.ShapeDtypeStruct((2**16, 2**16), jnp.float32)
    assert jax.eval_shape(lambda x: first_update(tx, x, x), leaf).shape == leaf.shape
