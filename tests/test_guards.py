import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale

import gradtx
from gradtx import metrics, sgd, skip_nonfinite, skip_spikes
from tests.frameworks import KEY, X, loss_of
from tests.helpers import random_tree, run, step


@pytest.mark.parametrize("bad", [jnp.nan, jnp.inf, -jnp.inf])
@pytest.mark.parametrize("guard", [skip_nonfinite, skip_spikes])
@pytest.mark.parametrize(
    "inner", [gradtx.adamw(0.01), gradtx.declare(optax.adamw(0.01), "step")], ids=["ours", "optax"]
)
def test_a_bad_step_leaves_weights_and_inner_state_as_they_were(guard, inner, bad):
    tx, grads = guard(inner), random_tree(1)
    params, state, _ = run(tx, random_tree(0, jnp.bfloat16), random_tree(1, steps=3))
    new_params, new_state, _ = step(tx, params, state, grads | {"gain": jnp.float32(bad)})
    (old,), (new,) = state.stages.values(), new_state.stages.values()
    chex.assert_trees_all_equal(
        (new_params, new["inner"], new_state.exact), (params, old["inner"], state.exact)
    )


def test_never_gives_up_and_counts():
    series = jnp.array([1.0] + [jnp.nan] * 500 + [1.0, jnp.nan, jnp.nan])
    params, state, _ = run(skip_nonfinite(sgd(1)), 0.0, series)
    found = metrics(state)
    assert (params, found["step"], found["skipped_steps"], found["skipped_in_a_row"]) == (
        -2,
        2,
        502,
        2,
    )


def test_a_huge_finite_gradient_is_clipped_not_skipped():
    tx = skip_nonfinite(gradtx.chain(gradtx.clip_by_global_norm(1), sgd(1)))
    np.testing.assert_allclose(
        run(tx, jnp.zeros(2), jnp.array([[3e30, 4e30]]))[0], [-0.6, -0.8], rtol=1e-6
    )


def taken(norms):
    return np.asarray(run(skip_spikes(sgd(1)), 0.0, jnp.asarray(norms, jnp.float32))[2] != 0)


NOISE = np.exp(0.4 * np.random.default_rng(0).standard_normal(600))


def test_spikes_alone_are_skipped_while_the_norm_drifts():
    norms, spikes = NOISE * np.logspace(1, -1, 600), [50, 51, 300, 550]
    norms[spikes] *= 100
    assert np.flatnonzero(~taken(norms)).tolist() == spikes


@pytest.mark.parametrize("noise", [NOISE, np.ones(600)], ids=["noisy", "constant"])
def test_a_lasting_rise_is_accepted(noise):
    steps = taken(noise * np.where(np.arange(600) < 300, 1, 1000))
    assert steps[:300].all()
    assert not steps[300]
    assert steps[320:].all()


def test_zero_gradients_do_not_make_the_next_one_a_spike():
    assert taken([1] * 20 + [0] * 100 + [1])[-1]


def test_float16_training_with_dynamic_scale():
    half = {"dtype": jnp.float16, "param_dtype": jnp.float16}
    model = nn.Sequential([nn.Dense(32, **half), nn.relu, nn.Dense(2, **half)])
    tx = skip_nonfinite(gradtx.chain(gradtx.clip_by_global_norm(1), gradtx.adam(0.02)))

    def body(carry, _):
        params, state, scaler = carry
        scaler, finite, loss, grads = scaler.value_and_grad(lambda p: loss_of(model.apply(p, X)))(
            params
        )
        return (*step(tx, params, state, grads)[:2], scaler), (loss, finite)

    params, scaler = (
        model.init(KEY, X),
        DynamicScale(scale=jnp.float32(2**24), fin_steps=jnp.int32(0)),
    )
    (_, state, _), (losses, finite) = jax.lax.scan(
        body, (params, tx.init(params), scaler), length=100
    )
    assert metrics(state)["skipped_steps"] == (~finite).sum() > 0
    assert losses[-1] < 0.2 * losses[0]


@pytest.mark.parametrize(("period", "size"), [(50, 4), (10, 10), (200, 4)])
def test_what_recurs_is_learned_and_a_true_spike_is_still_skipped(period, size):
    norms = np.where(np.arange(20_000) % period == period - 1, size, 1.0)
    norms[15_001] = 30 * size
    skipped = np.flatnonzero(~taken(norms))
    assert skipped[skipped > 6 * period].tolist() == [15_001]


def test_what_stops_recurring_is_forgotten():
    norms = np.where((np.arange(5000) % 50 == 49) & (np.arange(5000) < 1000), 4, 1.0)
    assert not taken([*norms, 4])[-1]


@pytest.mark.parametrize("mask", [None, "a"])
def test_no_later_stage_sees_what_a_guard_skips(mask):
    rest = gradtx.scale_by_rms(), gradtx.add_decayed_weights(0.1), gradtx.scale(-0.1)
    momentum = gradtx.scale_by_momentum()
    params, series = (random_tree(0, steps=n, shapes={"a": (2,), "b": ()}) for n in (None, 4))
    spoiled = jax.tree.map(lambda x: jnp.insert(x, 2, 1.0, axis=0), series)
    spoiled["a"] = spoiled["a"].at[2, 0].set(jnp.nan)
    found = run(gradtx.chain(gradtx.masked(skip_nonfinite(momentum), mask), *rest), params, spoiled)
    expected = run(gradtx.chain(momentum, *rest), params, series)[0]
    np.testing.assert_allclose(found[0]["a"], expected["a"], rtol=1e-5)
    assert (found[2]["b"][2] == 0) == (mask is None)


def test_a_guard_inside_accumulation_reaches_the_stages_after_it():
    tx = gradtx.chain(gradtx.accumulate(skip_nonfinite(gradtx.clip(9)), 1), gradtx.adamw(0.1))
    assert run(tx, 1.0, jnp.array([3, jnp.nan]))[2][1] == 0


@pytest.mark.parametrize("make", [sgd, optax.sgd])
def test_a_skipped_step_leaves_meta_gradients_finite(make):
    def final(rate):
        return run(skip_nonfinite(make(rate)), 0.0, jnp.array([3, jnp.nan, 3]))[0]

    assert jax.grad(final)(0.1) == -6
