"""Inside `shard_map` and `pmap`, where each device sees its own shard."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import gradtx
from tests.helpers import at, first_update, random_tree, run, step
from tests.test_sharding import AUTO, mesh_of

SPLIT = {"split": P("x"), "whole": P()}
PARAMS, SERIES = (
    random_tree(k, steps=n, shapes={"split": (8, 4), "whole": (3,)}) for k, n in ((0, None), (1, 3))
)


def in_shard_map(tx):
    def last_update(params, series):
        state = tx.init(params)
        for k in range(3):
            params, state, updates = step(tx, params, state, at(series, k))
        return updates

    specs = SPLIT, jax.tree.map(lambda spec: P(None, *spec), SPLIT)
    mapped = jax.shard_map(last_update, mesh=mesh_of(AUTO, (4, 1)), in_specs=specs, out_specs=SPLIT)
    return jax.jit(mapped)(PARAMS, SERIES)


WITH_NORMS = {
    "clip_by_global_norm": functools.partial(gradtx.clip_by_global_norm, 1),
    "lamb": functools.partial(gradtx.lamb, 0.1),
    "lars": functools.partial(gradtx.lars, 0.1),
    "skip_nonfinite": functools.partial(
        gradtx.skip_nonfinite, gradtx.accumulate(gradtx.adam(0.1), 3)
    ),
    "skip_spikes": functools.partial(gradtx.skip_spikes, gradtx.adam(0.1)),
}


@pytest.mark.parametrize("name", WITH_NORMS)
def test_a_norm_in_shard_map_is_right_given_the_axis_and_an_error_without(name):
    make = WITH_NORMS[name]
    chex.assert_trees_all_close(
        in_shard_map(make(axis_name="x")), at(run(make(), PARAMS, SERIES)[2], 2), rtol=1e-4
    )
    with pytest.raises(ValueError, match=f"^{name}: .* pass axis_name='x'"):
        in_shard_map(make())


@pytest.mark.parametrize(
    "tx",
    [
        gradtx.muon(1),
        gradtx.soap(1),
        gradtx.shampoo(1),
        gradtx.adafactor(),
        gradtx.prodigy(),
        gradtx.cautious(),
    ],
)
def test_rules_that_need_whole_leaves_refuse_shards(tx):
    with pytest.raises(ValueError, match=r"'split' differs .* needs whole leaves"):
        in_shard_map(tx)


def test_clipping_in_pmap():
    tx = gradtx.clip_by_global_norm(1, axis_name="x")
    np.testing.assert_allclose(
        jax.pmap(lambda g: first_update(tx, g, g), "x")(jnp.ones((4, 4))), 0.25
    )


def test_narrow_state_from_outside_shard_map_is_refused_with_its_cause():
    tx, params = gradtx.adam(1, storage="int8"), jnp.ones((64, 64))
    state = tx.init(params)
    specs = jax.tree.map(lambda x: P("x") if x.ndim else P(), (params, state))
    mapped = jax.shard_map(tx.update, mesh=mesh_of(AUTO, (4, 1)), in_specs=specs, out_specs=specs)
    with pytest.raises(ValueError, match="Call init and update both inside shard_map"):
        mapped(params, state)
