"""Sums and the order of leaves take several forms for speed. Each must give the plain result."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx._compute.norms import mean_square
from gradtx._cpu import sums as leaf_sums
from tests.helpers import first_update, random_tree, run

SHAPES = [(), (5,), (4099,), (3, 2003), (67, 131), (160, 128), (131, 3, 17)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sums_of_any_shape_equal_numpy(shape):
    x = np.random.default_rng(0).standard_normal(shape).astype("f4") - 1
    found = jax.jit(lambda x: (leaf_sums((x,)), leaf_sums((x, -x))))(x)
    total = x.sum(dtype="f8")
    np.testing.assert_allclose(jax.tree.leaves(found), [total, total, -total], rtol=1e-5)
    for axis in range(len(shape)):
        expected = (np.float64(x) ** 2).mean(axis)
        np.testing.assert_allclose(jax.jit(mean_square, static_argnums=1)(x, axis), expected, 1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_folded_sum_passes_on_what_is_not_finite(bad):
    np.testing.assert_equal(float(leaf_sums((jnp.ones((67, 131)).at[5, 7].set(bad),))[0]), bad)


def test_large_matrices_in_lanes_step_as_each_does_alone():
    shapes = {f"layer{k}": (256, 256) for k in range(6)}
    params, series = random_tree(shapes=shapes), random_tree(1, steps=2, shapes=shapes)
    tx = gradtx.muon(0.1, weight_decay=0.1)
    together = run(tx, params, series)[0]
    alone = run(tx, params["layer5"], series["layer5"])[0]
    np.testing.assert_allclose(together["layer5"], alone, atol=1e-5)


@pytest.mark.parametrize(("make", "side"), [(gradtx.adam, 4), (gradtx.muon, 256)])
def test_sharded_params_take_gradients_that_are_not(make, side):
    params = random_tree(shapes=dict.fromkeys("abc", (side, side)))
    grads, tx = jax.device_get(params), make(0.1)
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))
    sharded = jax.device_put(params, jax.NamedSharding(mesh, jax.P("data")))
    found, expected = (first_update(tx, x, grads) for x in (sharded, params))
    chex.assert_trees_all_close(jax.device_get(found), expected, atol=1e-3)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.complex64])
def test_cautious_does_not_hide_a_nan(dtype):
    grads = jnp.array([jnp.nan, 1, -2, 0], dtype)
    updates = first_update(gradtx.cautious(), grads, grads)
    assert jnp.isnan(updates[0])
    np.testing.assert_array_equal(updates[1:], [2, -4, 0])


@pytest.mark.parametrize("side", [4, 200, 512])
def test_under_nested_vmaps_only_the_norm_that_overflows_is_rescued(side):
    sizes = np.float32([[1e-3, 1], [1e25, 2]])
    tree = {name: jnp.ones((2, 2, side, side)) * sizes[..., None, None] for name in "abcd"}
    norms = jax.jit(jax.vmap(jax.vmap(gradtx.global_norm)))(tree)
    np.testing.assert_allclose(norms, 2 * side * sizes, rtol=1e-4)
