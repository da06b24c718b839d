"""JAX's switches, and leaves that are not plain arrays."""

import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.frameworks import import_nnx
from tests.helpers import at, first_update, random_tree, run, step

RATE = gradtx.warmup_cosine_decay_schedule(0.01, 0.1, 2, 10)
INJECTED = gradtx.inject_hyperparams(gradtx.adamw)(RATE, mask="*/kernel", storage="int8")
WRAPPED = gradtx.skip_spikes(gradtx.accumulate(gradtx.average_params(INJECTED), 2))
BUILD_EVERYTHING = """
import jax, optax, gradtx
from tests.registry import OPTIMIZERS
rate = gradtx.warmup_cosine_decay_schedule(0, 1, 2, 10)
for entry in OPTIMIZERS.values():
    injected = gradtx.inject_hyperparams(entry.make)(rate)
    tx = gradtx.chain(optax.zero_nans(), gradtx.scale(rate), injected)
    gradtx.skip_spikes(gradtx.average_params(gradtx.accumulate(gradtx.freeze(tx, "a"), 2)))
jax.config.update("jax_num_cpu_devices", 3)  # An error once the backend has started.
assert jax.device_count() == 3
"""


@pytest.mark.parametrize(
    "mode", [jax.disable_jit, chex.fake_jit, jax.debug_nans, lambda: jax.transfer_guard("disallow")]
)
def test_wrappers_run_in_every_mode(mode):
    params, series = random_tree(0, jnp.bfloat16), random_tree(1, steps=2)
    expected, grads = run(WRAPPED, params, series)[0], [at(series, k) for k in range(2)]
    with mode():
        state = WRAPPED.init(params)
        for each in grads:
            updates, state = WRAPPED.update(each, state, params)
            params = gradtx.apply_updates(params, updates)
    chex.assert_trees_all_equal(params, expected)


def test_building_does_not_start_the_backend():
    command, top = [sys.executable, "-c", BUILD_EVERYTHING], Path(__file__).parent.parent
    result = subprocess.run(command, cwd=top, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_refs_train_in_place(wrap):
    tx, params = gradtx.adamw(0.1), random_tree(0)
    refs = jax.tree.map(jax.new_ref, params)

    def advance(refs, state):
        gradtx.apply_updates(refs, tx.update(params, state, refs)[0])

    wrap(advance)(refs, tx.init(refs))
    expected = step(tx, params, tx.init(params), params)[0]
    chex.assert_trees_all_close(jax.tree.map(lambda ref: ref[...], refs), expected, atol=1e-6)


def test_nnx_refs_train():
    nnx = import_nnx()
    model = nnx.Dict(w=nnx.Param(jnp.ones(2), ref=True))
    optimizer = nnx.Optimizer(model, gradtx.adam(0.1), wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(model, nnx.state(nnx.Dict(w=nnx.Param(jnp.ones(2)))))
    np.testing.assert_allclose(model["w"][...], 0.8, rtol=1e-5)


class Unregistered:
    weight = np.ones(2)


def test_a_leaf_that_is_not_understood_is_an_error():
    tx, known, params = gradtx.sgd(1), {"layer": 1.0}, {"layer": Unregistered()}
    for call in (
        lambda: tx.init(params),
        lambda: tx.update(params, tx.init(known)),
        lambda: tx.update(known, tx.init(known), params),
        lambda: gradtx.global_norm(params),
    ):
        with pytest.raises(ValueError, match="'layer' is a Unregistered"):
            call()
    static = {"w": 1.0, "name": "relu", "act": jax.nn.relu}
    assert first_update(tx, static, static) == {"w": -1, "name": None, "act": None}
