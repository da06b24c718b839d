"""The check for users' transformations catches broken ones."""

import itertools

import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
from gradtx.testing import check_transformation


def mapping(function, next_state=lambda state: state):
    def update(grads, state, params=None):
        return jax.tree.map(function, grads), next_state(state)

    return optax.GradientTransformation(lambda _: {"n": jnp.zeros(1)}, update)


def mutate(state):
    state["n"] = state["n"] + 1
    return state


CALLS = itertools.count(1)
BROKEN = [
    (mapping(lambda g: -g / next(CALLS)), "update is not pure"),
    (mapping(lambda g: -0.1 * g, mutate), "update is not pure"),
    (optax.GradientTransformation(lambda _: next(CALLS), optax.sgd(1).update), "init is not pure"),
    (mapping(lambda g: -0.1 * g * (2 if isinstance(g, jax.core.Tracer) else 1)), "jit changes"),
    (mapping(lambda g: -0.1 * g if g.sum() > 0 else -0.2 * g), "jit changes"),
    (mapping(lambda g: -0.1 * g, lambda s: {"n": jnp.tile(s["n"], 2)}), "the state changes"),
    (mapping(lambda g: -0.1 * g, lambda s: {"n": s["n"].astype(int)}), "the state changes"),
    (mapping(lambda g: -0.1 * g.astype(jnp.float32)), "shapes and dtypes of the params"),
    (mapping(jnp.sqrt), "not finite"),
    (mapping(lambda g: 0.01 * g), "does not descend"),
    (mapping(jnp.zeros_like), "does not descend"),
    (gradtx.declare(optax.clip(1), "step"), "declared as a step, but points along"),
    (gradtx.declare(optax.sgd(0.1), "gradient"), "declared as an edit .* points against"),
    (gradtx.lift(lambda leaf, state: -leaf.direction, kind="before_step"), "points against"),
]


@pytest.mark.parametrize(("tx", "message"), BROKEN)
def test_catches(tx, message):
    with pytest.raises(AssertionError, match=message):
        check_transformation(tx)


@pytest.mark.parametrize(
    "wrap", [gradtx.skip_spikes, gradtx.average_params, lambda tx: gradtx.accumulate(tx, 2)]
)
def test_passes_sound_wrappers(wrap):
    check_transformation(wrap(gradtx.adam(0.05)))


def test_passes_a_stage_on_the_users_params():
    check_transformation(gradtx.cautious(), [jnp.ones(3)], descends=False)
