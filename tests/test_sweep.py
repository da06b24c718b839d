"""What must hold for every optimizer."""

import inspect
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx.testing import check_transformation
from tests.helpers import SQUARE, at, first_update, random_tree, repeat, run, step
from tests.registry import OPTIMIZERS, each_optimizer

PARITY = [
    pytest.param(entry, settings, id=f"{name}{list(settings)}")
    for name, entry in OPTIMIZERS.items()
    for settings in ({}, *entry.unusual)
    if entry.oracle
]


@pytest.mark.parametrize(("entry", "settings"), PARITY)
def test_equals_optax_over_100_steps(x64, entry, settings):
    rate = (lambda step: entry.rate / (1.0 + step.astype(float) / 50)) if settings else entry.rate
    params, series = random_tree(0), random_tree(1, steps=100)
    series = optax.tree.add(series, repeat(random_tree(2), 100))  # A steady part, as in training.
    ours = run(entry.make(rate, **settings), params, series)[2]
    with jax.numpy_dtype_promotion("standard"):
        theirs = run(entry.oracle(rate, **settings), params, series)[2]
    # On a loss with no minimum, an eager Prodigy runs away until Optax's overflows.
    bounded = np.flatnonzero(abs(theirs["gain"]) < 1e30)
    assert len(bounded) > 30
    chex.assert_trees_all_close(at(ours, bounded), at(theirs, bounded), rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize(
    "name", ["sgd", "rmsprop", "adam", "adamw", "adamax", "adagrad", "adabelief", "lamb"]
)
def test_complex_gradients_follow_optax(x64, name):
    entry, params, series = OPTIMIZERS[name], random_tree(0, complex), random_tree(1, complex, 20)
    ours = gradtx.chain(gradtx.clip_by_global_norm(3.0), entry.make(0.1))
    theirs = optax.chain(optax.clip_by_global_norm(3.0), entry.oracle(0.1))
    with jax.numpy_dtype_promotion("standard"):
        expected = run(theirs, params, series)[0]
    chex.assert_trees_all_close(run(ours, params, series)[0], expected)


@each_optimizer
def test_keeps_the_protocol(entry):
    with jax.numpy_rank_promotion("raise"):
        check_transformation(entry.make(entry.rate))


@each_optimizer
def test_every_number_can_be_a_schedule_that_is_read_at_each_step(entry):
    defaults = {k: p.default for k, p in inspect.signature(entry.make).parameters.items()}
    first = {k: v for k, v in defaults.items() if isinstance(v, float)}
    first["learning_rate"] = entry.rate
    second = {name: 0.75 * value for name, value in first.items()}
    schedules = {name: gradtx.linear_schedule(first[name], second[name], 0, 2) for name in first}
    params, series = random_tree(0, shapes=SQUARE), random_tree(1, steps=2, shapes=SQUARE)
    halfway, state, _ = run(entry.make(**first), params, series)
    expected = run(entry.make(**second), halfway, series, state)
    found = run(entry.make(**schedules), params, jax.tree.map(lambda x: x[np.r_[:2, :2]], series))
    chex.assert_trees_all_equal_shapes_and_dtypes(found[1], expected[1])
    chex.assert_trees_all_close(at(found[2], -1), at(expected[2], -1), rtol=2e-3, atol=1e-9)


@each_optimizer
def test_a_skipped_step_changes_nothing(entry):
    params, series = random_tree(0), random_tree(1, steps=4)
    spoiled = jax.tree.map(lambda x: jnp.insert(x, jnp.array([0, 2]), jnp.nan, axis=0), series)
    final, state, _ = run(gradtx.skip_nonfinite(entry.make(entry.rate)), params, spoiled)
    expected = run(entry.make(entry.rate), params, series)[:2]
    chex.assert_trees_all_close(
        (final, state.stages["0_skip_nonfinite"]["inner"]), expected, rtol=1e-4, atol=1e-5
    )


@each_optimizer
def test_is_a_value(entry):
    tx = entry.make(0.125)
    init, update = tx
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    assert (init, update) == (tx.init, tx.update)
    assert len({tx, entry.make(np.float32(0.125)), pickle.loads(pickle.dumps(tx))}) == 1
    assert tx != entry.make(0.25)
    assert "0.125" in repr(tx)


@each_optimizer
def test_vmap_over_the_learning_rate_equals_separate_runs(entry):
    params, series = random_tree(0), random_tree(1, steps=4)
    rates = entry.rate * jnp.array([0.5, 1.0])
    swept = jax.vmap(lambda rate: run(entry.make(rate), params, series)[0])(rates)
    alone = run(entry.make(entry.rate), params, series)[0]
    chex.assert_trees_all_close(at(swept, 1), alone, rtol=1e-4, atol=1e-5)


@each_optimizer
def test_zero_gradients_give_finite_steps_and_meta_gradients(entry):
    def total(rate, grads):
        params = run(entry.make(rate), random_tree(0), repeat(grads, 2))[0]
        return sum(x.sum() for x in jax.tree.leaves(params))

    zeros = jax.tree.map(jnp.zeros_like, random_tree())
    chex.assert_tree_all_finite(jax.jit(jax.value_and_grad(total, (0, 1)))(entry.rate, zeros))


@each_optimizer
def test_leaves_that_cannot_train_are_untouched(entry):
    tx, key = entry.make(entry.rate), jax.random.key(0)
    still = {"ids": jnp.array([5, 7]), "on": jnp.array(True), "idle": jnp.ones(2), "none": None}
    params = still | {"bias": jnp.ones(3), "key": key, "empty": jnp.ones((0,))}
    grads = {
        "bias": jnp.ones(3),
        "empty": jnp.ones((0,)),
        "ids": jnp.array([1, 1]),
        "on": np.zeros((), jax.dtypes.float0),
        "key": np.zeros((), jax.dtypes.float0),
        "idle": None,
        "none": None,
    }
    updates, _ = jax.jit(tx.update)(grads, tx.init(params), params)
    new = gradtx.apply_updates(params, updates)
    chex.assert_trees_all_equal({name: new[name] for name in still}, still, strict=True)
    assert new["key"] == key
    assert (updates["bias"] < 0).all()
    chex.assert_trees_all_equal(optax.apply_updates(still, {k: updates[k] for k in still}), still)


@each_optimizer
def test_empty_tree(entry):
    tx = entry.make(entry.rate)
    updates, state = tx.update({}, tx.init({}), {})
    assert updates == {}
    chex.assert_trees_all_equal_structs(state, tx.init({}))


@each_optimizer
def test_state_can_be_donated_and_its_count_stops_at_the_int32_limit(entry):
    tx, params, limit = entry.make(entry.rate), random_tree(), np.iinfo(np.int32).max
    state = tx.init(params)._replace(count=jnp.int32(limit - 1))
    jitted = jax.jit(step, static_argnums=0, donate_argnums=(1, 2))
    for seed in range(3):
        params, state, _ = jitted(tx, params, state, random_tree(seed))
    assert state.count == limit
    chex.assert_tree_all_finite(params)


def test_equal_optimizers_compile_once():
    traces = []

    @jax.jit(static_argnums=0)
    def update(tx, x):
        traces.append(tx)
        return first_update(tx, x, x)

    for rate in (0.1, 0.1, 0.1, 0.2):
        update(gradtx.adam(rate), jnp.ones(2))
    assert len(traces) == 2


def test_prints_as_the_chain_it_is():
    tx = gradtx.chain(gradtx.clip(1), gradtx.sgd(0.1))
    assert repr(tx) == "chain(clip(max_delta=1.0), scale_by_learning_rate(learning_rate=0.1))"


@each_optimizer
@pytest.mark.parametrize("size", [1e20, 3e38])
def test_a_huge_gradient_leaves_everything_finite(entry, size):
    shapes = {"kernel": (128, 128), "bias": (2,)}
    params, series = random_tree(0, shapes=shapes), random_tree(1, steps=4, shapes=shapes)
    series = jax.tree.map(lambda x: x.at[1, 0].set(size), series)
    chex.assert_tree_all_finite(run(entry.make(entry.rate), params, series))


@each_optimizer
def test_runs_without_jit_and_raises_no_false_alarm(entry):
    tx = gradtx.chain(gradtx.clip_by_global_norm(1), entry.make(entry.rate))
    params, grads = random_tree(0, shapes=SQUARE), random_tree(1, shapes=SQUARE)
    state = tx.init(params)
    with jax.transfer_guard("disallow"):
        expected = tx.update(grads, state, params)[0]
    with jax.disable_jit(), jax.debug_nans():
        found = first_update(tx, params, grads)
    chex.assert_trees_all_close(found, expected, rtol=2e-2, atol=1e-6)


@each_optimizer
def test_shapes_alone_give_the_same_layout(entry):
    tx, params = entry.with_moments(storage="int8"), random_tree(0, jnp.bfloat16, shapes=(64, 64))
    abstract = jax.eval_shape(lambda: params)
    chex.assert_trees_all_equal_shapes_and_dtypes(tx.init(abstract), tx.init(params))
