"""Compiled steps need no buffers the size of the parameters."""

import jax
import jax.numpy as jnp
import pytest

import gradtx
from tests.helpers import compile_step

PARAMS = {
    f"layer{k}": {
        "kernel": jax.ShapeDtypeStruct((512, 1024), jnp.float32),
        "bias": jax.ShapeDtypeStruct((1024,), jnp.float32),
    }
    for k in range(4)
}
CLIPPED = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(1e-3))
SHARES = {
    "accumulate": (gradtx.accumulate(CLIPPED, 8), 0.01),
    "skip_nonfinite": (gradtx.skip_nonfinite(CLIPPED), 0.01),
    "clip, then skip": (
        gradtx.chain(gradtx.clip_by_global_norm(1), gradtx.skip_spikes(gradtx.adam(1))),
        0.01,
    ),
    "skip_spikes": (gradtx.skip_spikes(gradtx.adamw(1)), 0.01),
    "average_params": (gradtx.average_params(gradtx.adamw(1)), 0.01),
    "adabelief": (gradtx.adabelief(1), 0.01),
    "lars": (gradtx.lars(1, 0.1), 0.15),
    "lion": (gradtx.lion(0.1), 0.01),
    "adadelta": (gradtx.adadelta(), 0.01),
    "schedule-free": (gradtx.schedule_free_adamw(), 0.01),
    "lamb": (gradtx.lamb(0.1), 0.15),
    "adafactor": (gradtx.adafactor(0.1), 0.15),
    "clip + adamw": (CLIPPED, 0.01),
    "nesterov": (gradtx.sgd(0.1, 0.9, nesterov=True), 0.01),
    "centered": (gradtx.rmsprop(0.1, centered=True), 0.01),
}


@pytest.mark.parametrize(("tx", "share"), SHARES.values(), ids=SHARES)
def test_scratch_is_a_small_share_of_the_params(tx, share):
    scratch = compile_step(tx, PARAMS).memory_analysis().temp_size_in_bytes
    assert scratch < share * sum(4 * x.size for x in jax.tree.leaves(PARAMS))


def test_compensation_needs_no_scratch():
    params = jax.tree.map(lambda x: x.update(dtype=jnp.bfloat16), PARAMS)
    assert compile_step(CLIPPED, params).memory_analysis().temp_size_in_bytes < 100_000
