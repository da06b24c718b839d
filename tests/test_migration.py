"""Continuing from Optax's state."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import from_optax_state
from tests.frameworks import each_framework
from tests.helpers import random_tree, run
from tests.registry import MASK


def rate(step):
    return 0.1 / (1 + step.astype(float))


RMS = {"decay": 0.9, "eps_in_sqrt": True}
JOBS = {
    "sgd": lambda lib: lib.sgd(rate),
    "momentum": lambda lib: lib.sgd(0.1, 0.9, nesterov=True),
    "rmsprop": lambda lib: lib.rmsprop(rate, **RMS, momentum=0.5),
    "centered": lambda lib: lib.rmsprop(0.1, **RMS, centered=True),
    "corrected": lambda lib: lib.rmsprop(0.1, **RMS, centered=True, bias_correction=True),
    "adam": lambda lib: lib.adam(0.1, nesterov=True),
    "adamw": lambda lib: lib.chain(
        lib.clip_by_global_norm(1), lib.adamw(rate, weight_decay=0.1, mask=MASK)
    ),
    "lion": lambda lib: lib.lion(rate),
    "partition": lambda lib: lib.partition({True: lib.adam(rate), False: lib.adam(0.2, 0.5)}, MASK),
    "frozen": lambda lib: lib.partition({True: lib.adam(rate), False: optax.set_to_zero()}, MASK),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_takes_the_steps_that_optax_would(x64, job):
    params, old, _ = run(job(optax), random_tree(0), random_tree(1, steps=7))
    state, series = from_optax_state(job(gradtx), old, params), random_tree(2, steps=5)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, job(gradtx).init(params))
    ours, theirs = run(job(gradtx), params, series, state), run(job(optax), params, series, old)
    chex.assert_trees_all_close(ours[2], theirs[2], rtol=1e-9)


def test_can_add_a_guard_and_narrow_storage():
    series = random_tree(1, steps=7, shapes=(64, 64))
    params, old, _ = run(optax.adam(0.1), series[0], series)
    tx = gradtx.skip_nonfinite(gradtx.adam(0.1, storage="int8"))
    _, state, ours = run(tx, params, series[:1], from_optax_state(tx, old, params))
    np.testing.assert_allclose(ours, run(optax.adam(0.1), params, series[:1], old)[2], atol=0.02)
    assert gradtx.metrics(state)["step"] == 8


@each_framework
def test_reads_the_state_of_every_framework(train):
    params, old, _ = train(optax.adam(0.01), 3, jnp.bfloat16)
    state = from_optax_state(gradtx.adam(0.01), old, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, gradtx.adam(0.01).init(params))
    found = jax.tree.leaves(state.stages["1_scale_by_rms"]["nu"])
    chex.assert_trees_all_equal(found, [jnp.float32(x) for x in jax.tree.leaves(old[0].nu)])


def test_a_missing_count_can_be_given():
    old = optax.sgd(0.1, 0.9).init(0.0)
    assert from_optax_state(gradtx.sgd(rate, 0.9), old, 0.0, step=40).count == 40


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (gradtx.adam(1), optax.adafactor(1), "holds a FactoredState"),
        (gradtx.adam(1), optax.MultiSteps(optax.adam(1), 2), "holds a MultiStepsState"),
        (gradtx.adam(1), optax.lion(1), "nothing that scale_by_momentum"),
        (gradtx.adam(1, bias_correction=False), optax.adam(1), "nothing that scale_by_momentum"),
        (gradtx.sgd_momentum(1), optax.sgd(1, 0.9), "nothing that scale_by_momentum"),
        (gradtx.adam(1), optax.masked(optax.adam(1), MASK), "can take for 'hidden/bias'"),
        (gradtx.sgd(1), optax.adam(1), "would be lost"),
        (gradtx.adamax(1), optax.adamax(1), "holds scale_by_max"),
        (gradtx.adam(1, b1=rate), optax.adam(1), "is a schedule"),
        (gradtx.sgd(rate, 0.9), optax.sgd(1, 0.9), "Pass step="),
        (optax.adam(1), optax.adam(1), "must be a gradtx"),
    ],
)
def test_refuses_what_it_cannot_map(ours, theirs, message):
    with pytest.raises(ValueError, match=f"^from_optax_state: .*{message}"):
        from_optax_state(ours, theirs.init(random_tree()), random_tree())


def test_refuses_the_state_of_another_model():
    with pytest.raises(ValueError, match=r"for 'w' has shape \(1,\), not \(3,\)"):
        from_optax_state(gradtx.adam(1), optax.adam(1).init({"w": jnp.ones(1)}), {"w": jnp.ones(3)})
