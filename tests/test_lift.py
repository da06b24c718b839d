"""A user's rule gets what the built-in ones get."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import gradtx
from tests.helpers import first_update, repeat, run


def row_momentum(leaf, state, decay, gain):
    state.mu = decay.average(state.mu, leaf.direction)
    state.rows = state.rows + leaf.gradient.sum(-1)
    return gain * state.mu + leaf.count.astype(float)


def row_zeros(param):
    return jnp.zeros(param.shape[:-1])


def make(decay=0.5, gain=2.0):
    state = {"mu": gradtx.Moment(), "rows": row_zeros}
    return gradtx.lift(
        row_momentum,
        kind="gradient",
        state=state,
        momentum="mu",
        decay=gradtx.Decay(decay),
        gain=gain,
    )


def test_rule_is_lifted_to_a_mixed_tree():
    params = {"w": jnp.ones((2, 3), jnp.bfloat16), "ids": jnp.arange(2)}
    series = {"w": jnp.ones((2, 2, 3)), "ids": None}
    _, state, updates = run(make(gain=lambda step: 2 + 2 * step), params, series)
    np.testing.assert_array_equal(updates["w"][:, 0, 0], [1, 4])
    np.testing.assert_array_equal(updates["ids"], 0)
    kept = state.stages["0_row_momentum"]
    np.testing.assert_array_equal(kept["rows"]["w"], [6, 6])
    assert (kept["mu"]["w"].dtype, kept["mu"]["ids"]) == (jnp.float32, None)


def test_rule_is_a_value():
    assert make() == pickle.loads(pickle.dumps(make(gain=np.float32(2)))) != make(0.6)
    assert repr(make()) == "row_momentum(decay=0.5, gain=2.0)"


def test_momentum_rule_lets_later_stages_see_the_gradient():
    tx = gradtx.chain(make(gain=6.0), gradtx.scale_by_rms(0, eps=0))
    np.testing.assert_allclose(first_update(tx, jnp.ones(2), jnp.full(2, 5.0)), 3)


def test_decay_is_checked():
    with pytest.raises(ValueError, match=r"^row_momentum: decay must be at least 0 and below 1"):
        make(decay=2)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda leaf, state: leaf.direction.sum(), "must return a direction of shape"),
        (lambda leaf, state: state.nu, r"no state 'nu', only \['mu'\]"),
        (lambda leaf, state: setattr(state, "mu", jnp.ones(())), r"state.mu has shape \(3,\)"),
        (lambda leaf, state: leaf.direction @ jnp.ones(2), "contracting dimensions"),
    ],
)
def test_a_fault_in_a_rule_names_the_leaf(rule, message):
    params = {"layer": {"bias": jnp.ones(3)}}
    with pytest.raises(Exception, match=f"(?s){message}.*'layer/bias'"):
        first_update(gradtx.lift(rule, state={"mu": gradtx.Moment()}), params, params)


def draw(leaf, state):
    return jax.random.normal(leaf.key, leaf.direction.shape)


def draw_with_own_key(leaf, state):
    state.key, key = jax.random.split(state.key)
    return jax.random.normal(key, leaf.direction.shape)


def add_draw(leaf, state):
    return leaf.direction + draw(leaf, state)


ZEROS = {"a": jnp.zeros(500), "b": jnp.zeros(500)}


@pytest.mark.parametrize(
    "tx",
    [
        gradtx.lift(draw, random_seed=1),
        gradtx.lift(draw_with_own_key, state={"key": lambda param: jax.random.key(1)}),
    ],
)
def test_noise_differs_by_leaf_and_step_and_resumes_from_msgpack(tx):
    tx = gradtx.skip_nonfinite(tx)
    noise = run(tx, ZEROS, repeat(ZEROS, 2))[2]
    np.testing.assert_allclose(np.cov(np.vstack([noise["a"], noise["b"]])), np.eye(4), atol=0.2)
    saved = serialization.to_bytes(tx.update(ZEROS, tx.init(ZEROS))[1])
    resumed = tx.update(ZEROS, serialization.from_bytes(tx.init(ZEROS), saved))[0]
    np.testing.assert_allclose(resumed["a"], noise["a"][1], atol=1e-6)


def test_stages_and_seeds_draw_independently():
    def noise(seed):
        stage = gradtx.lift(add_draw, random_seed=seed)
        return first_update(gradtx.chain(stage, stage), ZEROS, ZEROS)["a"]

    np.testing.assert_allclose(np.cov(jax.vmap(noise)(jnp.arange(2))), 2 * np.eye(2), atol=0.4)


def newton(leaf, state, curvature, mode, damping):
    return -leaf.direction / (curvature + damping) if mode == "on" else leaf.direction


def test_extra_arguments_are_shared_or_split_by_leaf():
    tx, ones = (
        gradtx.lift(newton, extra_args=["curvature", "mode", "damping"]),
        {"a": 1.0, "b": 1.0},
    )
    extra = {"curvature": {"a": 1.0, "b": 3.0}, "mode": "on", "damping": 1.0}
    assert tx.update(ones, tx.init(ones), **extra)[0] == {"a": -0.5, "b": -0.25}
    with pytest.raises(ValueError, match=r"newton needs curvature. Call update\(.*curvature="):
        tx.update(ones, tx.init(ones))


def total(leaf, state):
    state.total = state.total.astype(float) + leaf.direction
    return leaf.param.sum()


def over_tree(change):
    declared = {"inner": gradtx.sgd(1), "state": {"total": gradtx.Moment()}}
    return gradtx.lift_tree(lambda signals, state: change(signals), **declared)


def centre(signals, state):
    signals, weights = signals.visit(total)
    state.metric_weights = weights
    return signals.with_directions(jax.tree.map(jnp.subtract, signals.directions, signals.params))


def test_a_stage_over_the_tree_sees_its_own_leaves_as_scaled_so_far():
    declared = {"state": {"total": gradtx.Moment()}, "scalars": {"metric_weights": 0.0}}
    stage = gradtx.lift_tree(centre, kind="gradient", **declared)
    tx = gradtx.chain(gradtx.scale(2), gradtx.masked(stage, ["a", "b"]))
    params = {"a": jnp.float32(1), "b": jnp.float32(2), "c": jnp.float32(4)}
    updates, state = tx.update(params, tx.init(params), params)
    assert updates == {"a": 1, "b": 2, "c": 8}
    assert state.stages["1_centre"]["total"] == {"a": 2, "b": 4, "c": None}
    assert gradtx.metrics(state)["weights"] == 3


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (lambda: gradtx.lift(draw), "Pass random_seed="),
        (lambda: gradtx.lift(lambda leaf, state: leaf.as_matrices(1)), "Pass matrices=True"),
        (lambda: gradtx.lift(draw, kind="rate"), "kind must be one of"),
        (lambda: gradtx.lift(draw, state={"mu": gradtx.Moment(initial="x")}), "not a setting"),
        (lambda: gradtx.lift_tree(lambda signals, state: None), "must return its signals"),
        (lambda: over_tree(lambda x: x.gated(jnp.ones(2))), "needs a scalar"),
        (lambda: over_tree(lambda x: x.with_inner(gradtx.adam(1))), "but no more"),
        (lambda: over_tree(lambda x: x.with_directions({"a": None, "b": None})), "leaves out"),
        (lambda: over_tree(lambda x: x.branched(True, "nu")), "a Moment to branch"),
        (lambda: over_tree(lambda x: x.branched(True, "total").scaled(2)), "after `branched`"),
        (lambda: gradtx.lift(total, state={"total": lambda x: x.astype(int)}), "given float32"),
    ],
)
def test_a_missing_declaration_is_named(tx, message):
    with pytest.raises(ValueError, match=message):
        first_update(tx(), ZEROS, ZEROS)
