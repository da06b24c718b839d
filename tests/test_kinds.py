"""A result rests on what stages declare. Where that is not enough, there is an error."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import chain, declare, masked, partition, scale, sgd
from tests.helpers import first_update, repeat, run

ONES = {"a": jnp.ones(()), "b": jnp.ones(())}
REMEDY = r'gradtx.declare\(tx, "step"\)'


def trained(tx):
    return [round(float(x), 4) for x in run(tx, ONES, repeat(ONES, 3))[0].values()]


def descend(leaf, state):
    return -0.1 * leaf.direction


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (optax.chain(optax.scale(-1), optax.adam(0.1)), 1.3),
        (gradtx.lift(descend), 0.7),
        (optax.identity(), 4),
        (gradtx.clip(0.5), 2.5),
        (chain(optax.set_to_zero(), gradtx.add_decayed_weights(1)), 8),
    ],
)
def test_a_labelled_leaf_takes_its_transformation_whatever_that_does(tx, expected):
    assert trained(partition({"x": sgd(0.1), "y": tx}, {"a": "x", "b": "y"})) == [0.7, expected]


def test_set_to_zero_freezes_a_label():
    tx = partition({"x": gradtx.adam(0.1), "y": optax.set_to_zero()}, {"a": "x", "b": "y"})
    state = gradtx.accumulate(tx, 2).init(optax.tree.cast(ONES, jnp.bfloat16))
    assert (state.exact["b"], state.stages["0_accumulate"]["buffer"]["b"]) == (None, None)


@pytest.mark.parametrize(
    "tx",
    [
        masked(optax.sgd(1), "a"),
        masked(optax.clip(1), "a"),
        masked(gradtx.lift(descend), "a"),
        masked(scale(-1), "a"),
        masked(scale(0), "a"),
        masked(scale(lambda count: -0.1), "a"),
        masked(scale(gradtx.linear_schedule(1, -1, 5)), "a"),
        masked(scale(gradtx.join_schedules([gradtx.constant_schedule(1), jnp.negative], [5])), "a"),
        masked(gradtx.inject_hyperparams(scale)(gradtx.linear_schedule(1, -1, 5)), "a"),
        gradtx.accumulate(masked(optax.sgd(1), "a"), 2),
        chain(masked(sgd(1), "a"), optax.sgd(1)),
        chain(masked(optax.sgd(1), "a"), masked(gradtx.clip(1), "b")),
        partition({"x": chain(masked(optax.sgd(1), "a"), optax.clip(1))}, {"*": "x"}),
    ],
)
def test_a_leaf_is_not_frozen_or_left_to_climb_on_a_guess(tx):
    with pytest.raises(ValueError, match=f"what becomes of 'b'.*{REMEDY}"):
        tx.init(ONES)


def test_a_traced_rate_is_refused_until_it_is_declared():
    def final(rate, declared):
        step = declare(scale(-rate), "step") if declared else scale(-rate)
        return run(masked(chain(gradtx.scale_by_momentum(), step), "a"), ONES, repeat(ONES, 3))[0]

    with pytest.raises(ValueError, match=REMEDY):
        jax.jit(final, static_argnums=1)(0.1, False)
    for found in (final(0.1, False), jax.jit(final, static_argnums=1)(0.1, True)):
        np.testing.assert_allclose([found["a"], found["b"]], [1 - 0.0561, 1], rtol=1e-6)


def test_a_masked_warm_up_from_0_passes_the_other_leaves_on():
    warm_up = masked(scale(gradtx.linear_schedule(0, 1, 2)), "a")
    assert trained(optax.chain(optax.sgd(0.1), warm_up)) == [0.85, 0.7]


def test_nothing_is_rounded_away_on_a_guess():
    def update(factor, declared):
        stage = declare(scale(factor), "gradient") if declared else scale(factor)
        tx = chain(gradtx.clip_by_global_norm(1), stage)
        return first_update(tx, jnp.bfloat16(1), jnp.bfloat16(1e-3))

    with pytest.raises(ValueError, match=f"which is bfloat16.*{REMEDY}"):
        jax.jit(update, static_argnums=1)(0.5, False)
    assert jax.jit(update, static_argnums=1)(0.5, True) == update(0.5, False) == jnp.bfloat16(5e-4)


def test_a_traced_optax_stage_leaks_no_tracer():
    def update(factor):
        return first_update(chain(gradtx.adam(0.1), optax.scale(factor)), ONES, ONES)["a"]

    with jax.checking_leaks():
        np.testing.assert_allclose(jax.jit(update)(0.5), -0.05, rtol=1e-6)


def test_no_stage_or_schedule_is_tried_out():
    def untouchable(*args):
        raise AssertionError("called while building")

    pair = optax.GradientTransformation(lambda _: (), untouchable)
    tx = chain(masked(chain(pair, scale(untouchable)), "a"), sgd(1))
    assert tx.init(optax.tree.cast(ONES, jnp.bfloat16)).exact == ONES
    assert "untouchable" in repr(gradtx.inject_hyperparams(sgd)(untouchable))


def test_many_labels_each_reach_their_leaf():
    names = [f"layer{k}" for k in range(200)]
    tx = partition({n: sgd(k) for k, n in enumerate(names)}, dict(zip(names, names, strict=True)))
    updates = first_update(tx, ones := dict.fromkeys(names, 1.0), ones)
    assert [-updates[name] for name in names] == list(range(200))
