"""A user's rule gets what the built-in ones get."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.helpers import first_update, run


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
    _, state, updates = run(make(gain=lambda step: 2.0 + 2 * step), params, series)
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
