"""Real training under Flax NNX, Linen, Haiku and Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import gradtx
from tests.frameworks import each_framework, equinox_net
from tests.helpers import random_tree, run


def is_matrix(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


@each_framework
def test_trains_as_optax_does(train):
    def losses(library):
        adamw = library.adamw(0.03, weight_decay=0.1, mask=is_matrix if library is gradtx else None)
        if library is optax:  # Optax takes an Equinox mask for a function, so decay by hand.
            decay = optax.stateless_with_tree_map(lambda u, p: u + 0.1 * (p.ndim > 1) * p)
            adamw = optax.chain(optax.scale_by_adam(), decay, optax.scale(-0.03))
        return train(library.chain(library.clip_by_global_norm(0.2), adamw), 60)[2]

    ours = losses(gradtx)
    assert ours[-1] < 0.2 * ours[0]
    np.testing.assert_allclose(ours[:20], losses(optax)[:20], rtol=1e-3)


@each_framework
def test_bfloat16_models_learn_from_steps_that_would_round_away(train):
    params, _, losses = train(gradtx.chain(optax.zero_nans(), gradtx.adam(1e-4)), 200, jnp.bfloat16)
    assert {x.dtype for x in jax.tree.leaves(params)} == {jnp.dtype(jnp.bfloat16)}
    plain = train(optax.adam(1e-4), 200, jnp.bfloat16)[2]
    assert losses[0] - losses[-1] > 1.5 * (plain[0] - plain[-1]) > 0


@pytest.mark.parametrize("tx", [gradtx.adamw(0.1), gradtx.chain(optax.adamw(0.1))])
def test_equinox_model_need_not_be_filtered_for_update(tx):
    model = equinox_net()
    arrays = eqx.filter(model, eqx.is_array)
    new = gradtx.apply_updates(model, tx.update(arrays, tx.init(arrays), model)[0])
    assert new.activation is model.activation
    np.testing.assert_allclose(abs(new.head.bias - model.head.bias), 0.1, rtol=1e-3)


def test_an_equinox_mask_is_a_tree_although_it_is_callable():
    params = eqx.filter(equinox_net(), eqx.is_array)
    tx = gradtx.add_decayed_weights(1.0, is_matrix(params))
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    np.testing.assert_array_equal(updates.head.weight, params.head.weight)
    np.testing.assert_array_equal(updates.head.bias, 0)


def test_checkpoint_from_a_constant_rate_continues_under_a_schedule():
    params, series = random_tree(0), random_tree(1, steps=3)
    _, state, _ = run(gradtx.sgd(0.1), params, series)
    scheduled = gradtx.sgd(lambda step: step.astype(float))
    restored = serialization.from_bytes(scheduled.init(params), serialization.to_bytes(state))
    np.testing.assert_allclose(scheduled.update(params, restored)[0]["gain"], -3 * params["gain"])
