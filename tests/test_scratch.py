"""Compiled steps need no buffers the size of the parameters."""

import jax
import jax.numpy as jnp
import pytest

import gradtx
from tests.helpers import compile_step


def layers(shape=(512, 1024), dtype=jnp.float32, count=4):
    shapes = {"kernel": shape, "bias": shape[-1:]}
    layer = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
    return {f"layer{k}": layer for k in range(count)}


def scratch_share(tx, params):
    scratch = compile_step(tx, params).memory_analysis().temp_size_in_bytes
    return scratch / sum(4 * x.size for x in jax.tree.leaves(params))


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
    "adagrad": (gradtx.adagrad(1), 0.01),
    "lars": (gradtx.lars(1, 0.1), 0.15),
    "lion": (gradtx.lion(0.1), 0.01),
    "adadelta": (gradtx.adadelta(), 0.01),
    "schedule-free": (gradtx.schedule_free_adamw(), 0.01),
    "lamb": (gradtx.lamb(0.1), 0.15),
    "adafactor": (gradtx.adafactor(0.1), 0.2),
    "clip + adafactor": (gradtx.chain(gradtx.clip_by_global_norm(1), gradtx.adafactor()), 0.2),
    "prodigy": (gradtx.prodigy(), 0.01),
    "clip + prodigy": (gradtx.chain(gradtx.clip_by_global_norm(1), gradtx.prodigy()), 0.15),
    "cautious": (
        gradtx.chain(gradtx.scale_by_momentum(), gradtx.scale_by_rms(), gradtx.cautious()),
        0.15,
    ),
    "clip + adamw": (CLIPPED, 0.01),
    "nesterov": (gradtx.sgd(0.1, 0.9, nesterov=True), 0.01),
    "centered": (gradtx.rmsprop(0.1, centered=True), 0.01),
}


@pytest.mark.parametrize(("tx", "share"), SHARES.values(), ids=SHARES)
def test_scratch_is_a_small_share_of_the_params(tx, share):
    assert scratch_share(tx, layers()) < share


PACKED = gradtx.inject_hyperparams(gradtx.adamw)(1e-3, storage="bfloat16")


@pytest.mark.parametrize("tx", [CLIPPED, gradtx.skip_nonfinite(PACKED)])
def test_compensation_needs_no_scratch(tx):
    assert scratch_share(tx, layers(dtype=jnp.bfloat16)) < 0.01


@pytest.mark.parametrize("name", ["clip + adamw", "adafactor", "lamb", "clip + prodigy"])
def test_sums_over_narrow_leaves_of_prime_sizes_need_little_scratch(name):
    assert scratch_share(SHARES[name][0], layers((503, 1013), jnp.float16, 2)) < 0.2


def test_muon_holds_the_temporaries_of_a_few_matrices_at_a_time():
    few, many = (scratch_share(gradtx.muon(0.1), layers((512, 512), count=n)) for n in (4, 12))
    assert many < 0.5 * few
