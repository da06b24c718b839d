import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import accumulate, chain, sgd, skip_nonfinite
from tests.frameworks import each_framework
from tests.helpers import at, random_tree, run, step


@pytest.mark.parametrize("library", [gradtx, optax])
def test_equals_one_large_batch_and_ticks_schedules_once(x64, library):
    adamw = library.adamw(gradtx.linear_schedule(0.1, 0, 5), weight_decay=0.1)
    tx = library.chain(library.clip_by_global_norm(2.0), adamw)
    params, series = random_tree(0), random_tree(1, steps=12)
    means = jax.tree.map(lambda x: x.reshape(4, 3, *x.shape[1:]).mean(1), series)
    final, state, updates = run(accumulate(tx, np.int64(3)), params, series)
    chex.assert_trees_all_close(final, run(tx, params, means)[0], rtol=1e-10)
    assert (updates["gain"] != 0).tolist() == [False, False, True] * 4
    assert gradtx.metrics(state)["step"] == 4


def test_the_inner_optimizer_runs_only_on_the_last_micro_step():
    calls = []

    def spy(updates, params):
        jax.debug.callback(calls.append, updates)
        return updates

    jax.block_until_ready(run(accumulate(optax.stateless(spy), 4), 0.0, jnp.arange(8.0)))
    jax.effects_barrier()
    assert calls == [1.5, 5.5]


def test_without_jit_and_with_python_schedules():
    tx = accumulate(sgd(lambda count: [1, 10][count]), lambda count: 1 if count == 0 else 2)
    params, state, moves = 0.0, tx.init(0.0), []
    for grads in (1.0, 2.0, 4.0):
        params, state, update = step(tx, params, state, grads)
        moves.append(update)
    assert moves == [-1, 0, -30]


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (accumulate(chain(optax.zero_nans(), sgd(0.5)), 2), [0, 0, 0, -0.5]),
        (accumulate(skip_nonfinite(sgd(0.5)), 2), [0, 0, 0, -0.5]),
        (skip_nonfinite(accumulate(sgd(0.5), 2)), [0, 0, -0.5, 0]),
    ],
)
def test_a_nan_does_not_outlive_its_window(tx, expected):
    np.testing.assert_array_equal(run(tx, 0.0, jnp.array([jnp.nan, 1, 1, 1]))[2], expected)


def test_a_bad_last_micro_step_does_not_end_the_window():
    tx = skip_nonfinite(accumulate(sgd(1), 2))
    np.testing.assert_array_equal(run(tx, 0.0, jnp.array([1, jnp.inf, 3]))[2], [0, 0, -2])


def test_a_gradient_that_is_sometimes_none():
    tx = accumulate(chain(gradtx.add_decayed_weights(0.5), sgd(1)), 2)
    params = {"always": jnp.ones(()), "first": jnp.ones(()), "never": jnp.ones(())}
    state = tx.init(params)
    for first in (2.0, None, None, None):
        params, state, _ = step(tx, params, state, {"always": 0.0, "first": first, "never": None})
    assert params == {"always": 0.25, "first": -0.5, "never": 1}


def test_small_steps_reach_bfloat16_weights():
    one = jnp.ones((), jnp.bfloat16)
    assert run(accumulate(sgd(1e-3), 2), one, jnp.ones(1000, jnp.bfloat16))[0] == 0.5


def test_vmap_and_grad():
    def final(rate, steps):
        return run(accumulate(sgd(rate), steps), 0.0, jnp.ones(6))[0]

    values, slopes = jax.vmap(jax.value_and_grad(final))(jnp.array([1.0, 2.0]), jnp.array([2, 3]))
    np.testing.assert_allclose([values, slopes], [[-3, -4], [-3, -2]])


def test_nested():
    tx, series = accumulate(accumulate(sgd(1), 2), 3), random_tree(0, steps=6)
    updates = run(tx, at(series, 0), series)[2]
    chex.assert_trees_all_close(
        at(updates, 5), jax.tree.map(lambda x: -x.mean(0), series), atol=1e-6
    )


@each_framework
def test_a_whole_recipe_trains_in_every_framework(train):
    adamw = gradtx.adamw(gradtx.warmup_cosine_decay_schedule(0, 0.05, 3, 60), mask="!*/b*")
    inner = gradtx.average_params(chain(gradtx.clip_by_global_norm(1), adamw), 0.9)
    params, state, losses = train(skip_nonfinite(accumulate(inner, 2)), 100, jnp.bfloat16)
    assert losses[-1] < 0.3 * losses[0]
    assert gradtx.metrics(state)["step"] == 50
    chex.assert_trees_all_equal_shapes_and_dtypes(gradtx.eval_params(state, params), params)


@pytest.mark.parametrize("first", [0, 1])
def test_each_step_is_the_mean_of_what_went_in_whatever_the_schedule(first):
    updates = run(accumulate(sgd(1), gradtx.linear_schedule(first, 4, 10)), 0.0, jnp.ones(30))[2]
    assert 10 < np.count_nonzero(updates) < 20
    np.testing.assert_allclose(updates[updates != 0], -1, rtol=1e-6)


@pytest.mark.parametrize(("steps", "expected"), [(2, [-2, 0]), (4, [0, -3])])
def test_the_window_may_change_in_its_middle(steps, expected):
    _, state, _ = run(accumulate(sgd(1), 8), 0.0, jnp.array([1.0, 2.0]))
    updates = run(accumulate(sgd(1), steps), 0.0, jnp.array([3.0, 6.0]), state)[2]
    np.testing.assert_allclose(updates, expected, rtol=1e-6)
