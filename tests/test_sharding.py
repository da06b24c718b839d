"""Four CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from tests.helpers import first_update


def line(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("x",), axis_types=(kind,))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_state_is_sharded_as_the_params(kind, wrap):
    params = jax.device_put(jnp.full(8, jnp.nan, jnp.bfloat16), NamedSharding(line(kind), P("x")))
    state = wrap(gradtx.adam(0.1).init)(params)
    for moment in (optax.tree.get(state, "mu"), optax.tree.get(state, "nu")):
        assert moment.sharding.is_equivalent_to(params.sharding, 1)
        np.testing.assert_array_equal(moment, 0)
    assert state.exact.sharding.is_equivalent_to(params.sharding, 1)


def clip_in_shard_map(**settings):
    specs = {"split": P("x"), "whole": P()}
    tx = gradtx.clip_by_global_norm(1, **settings)
    clip = jax.shard_map(
        lambda g: first_update(tx, g, g), mesh=line(), in_specs=(specs,), out_specs=specs
    )
    return jax.jit(clip)({"split": jnp.ones(8), "whole": jnp.ones(8)})


def test_clipping_in_shard_map_counts_each_entry_once():
    np.testing.assert_allclose(jax.tree.leaves(clip_in_shard_map(axis_name="x")), 0.25)


def test_clipping_in_shard_map_without_the_axis_is_an_error():
    with pytest.raises(ValueError, match=r"^clip_by_global_norm: .* pass axis_name='x'"):
        clip_in_shard_map()


def test_clipping_in_pmap():
    tx = gradtx.clip_by_global_norm(1, axis_name="x")
    np.testing.assert_allclose(
        jax.pmap(lambda g: first_update(tx, g, g), "x")(jnp.ones((4, 4))), 0.25
    )
