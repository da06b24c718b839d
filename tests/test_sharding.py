"""Four CPU devices."""

import contextlib
import functools
import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from tests.frameworks import KEY, import_nnx
from tests.helpers import at, first_update, nbytes, random_tree, run, step
from tests.registry import OPTIMIZERS

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
each_kind = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
each_storage = pytest.mark.parametrize("storage", ["float32", "bfloat16", "int8"])
SHAPES = {"layers": {"kernel": (2, 128, 128), "bias": (2, 128)}}
SPECS = {"layers": {"kernel": P(None, "x", "y"), "bias": P(None, "y")}}
COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def mesh_of(kind, shape=(2, 2)):
    return jax.make_mesh(shape, ("x", "y"), axis_types=(kind, kind))


def place(tree, mesh, specs=SPECS):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def device_bytes(tree):
    return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))


def assert_same_sharding(a, b):
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)


@functools.cache
def jitted(tx):
    return jax.jit(lambda *args: step(tx, *args)[:2])


def train(tx, mesh=None):
    put = (lambda tree: place(tree, mesh)) if mesh else (lambda tree: tree)
    start, series = put(random_tree(0, shapes=SHAPES)), random_tree(1, steps=2, shapes=SHAPES)
    params, state = start, tx.init(start)
    for k in range(2):
        params, state = jitted(tx)(params, state, put(at(series, k)))
    return (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(optax.tree.sub(params, start))]),
        params,
        state,
    )


def assert_same_result(tx, kind, shape, tolerance):
    moved, params, state = train(tx, mesh := mesh_of(kind, shape))
    expected = train(tx)[0]
    assert np.linalg.norm(moved - expected) < tolerance * np.linalg.norm(expected)
    assert_same_sharding(params, place(params, mesh))
    return state, tx.init(params)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("kind", "shape"), [(AUTO, (2, 2)), (EXPLICIT, (4, 1))], ids=["auto", "explicit"]
)
def test_every_optimizer_gives_the_single_device_result(x64, name, kind, shape):
    state, first = assert_same_result(OPTIMIZERS[name].with_moments(), kind, shape, 1e-5)
    assert_same_sharding(state, first)


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("storage", ["bfloat16", "int8"])
@pytest.mark.parametrize(
    ("kind", "shape"), [(AUTO, (4, 1)), (EXPLICIT, (2, 2))], ids=["auto", "explicit"]
)
def test_narrow_storage_rounds_alike_on_any_mesh(name, storage, kind, shape):
    assert_same_sharding(
        *assert_same_result(OPTIMIZERS[name].with_moments(storage=storage), kind, shape, 5e-3)
    )


@each_kind
def test_wrappers_give_the_single_device_result(kind):
    inner = gradtx.chain(
        gradtx.clip_by_global_norm(1), optax.zero_nans(), gradtx.muon(0.1, normuon=True)
    )
    tx = gradtx.skip_spikes(gradtx.accumulate(gradtx.average_params(inner), 2))
    assert_same_sharding(*assert_same_result(tx, kind, (2, 2), 1e-3))


@each_kind
@each_storage
@pytest.mark.parametrize("make", [gradtx.adamw, gradtx.muon])
def test_each_device_holds_a_quarter_of_the_state(kind, storage, make):
    params = place(random_tree(0, jnp.bfloat16, shapes=SHAPES), mesh_of(kind))
    tx = make(0.1, storage=storage)
    eager, traced = tx.init(params), jax.jit(tx.init)(params)
    assert_same_sharding(eager, traced)
    chex.assert_trees_all_equal(eager, traced)
    assert device_bytes(eager) < 0.27 * nbytes(eager)


def collectives(tx, params):
    return COLLECTIVE.findall(jitted(tx).lower(params, tx.init(params), params).compile().as_text())


@each_kind
@each_storage
def test_elementwise_steps_have_no_collectives_and_clipping_has_one(kind, storage):
    shapes = {"a": (96, 96), "b": (96, 96), "c": (256, 64), "d": (64,), "e": (64,)}
    specs = {"a": P("x"), "b": P(None, "x"), "c": P("x"), "d": P("x"), "e": P()}
    params, tx = (
        place(random_tree(shapes=shapes), mesh_of(kind, (4, 1)), specs),
        gradtx.adamw(0.1, storage=storage),
    )
    assert collectives(tx, params) == []
    assert collectives(gradtx.chain(gradtx.clip_by_global_norm(1), tx), params) == ["all-reduce"]


@each_kind
def test_int8_works_where_shards_cut_through_blocks(kind):
    tx, grads = gradtx.adam(0.1, storage="int8"), random_tree(shapes=(4100,))
    sharded = place(grads, mesh_of(kind, (4, 1)), P("x"))
    np.testing.assert_allclose(
        first_update(tx, sharded, sharded), first_update(tx, grads, grads), rtol=1e-5
    )


@each_kind
@pytest.mark.parametrize("spec", [P("x"), P(None, "x"), P()], ids=["stack", "rows", "replicated"])
def test_stacked_matrices_are_orthogonalised_across_devices(kind, spec):
    def flops(params):
        return jitted(tx).lower(params, tx.init(params), params).compile().cost_analysis()["flops"]

    tx, params = gradtx.muon(0.1, routing={"*": "matrix"}), random_tree(shapes=(8, 64, 128))
    sharded = place(params, mesh_of(kind, (4, 1)), spec)
    # Under auto axes the type does not show that a leaf is replicated: see the ZeRO-1 test.
    assert flops(sharded) < (1.1 if (kind, spec) == (AUTO, P()) else 0.3) * flops(params)
    assert_same_sharding(
        jitted(tx)(sharded, tx.init(sharded), sharded), (sharded, tx.init(sharded))
    )


@each_kind
@pytest.mark.parametrize("make", [gradtx.adamw, gradtx.muon])
def test_zero_1_shards_the_state_of_replicated_params(kind, make):
    tx, mesh, whole = make(0.1, storage="int8"), mesh_of(kind), jax.tree.map(lambda _: P(), SPECS)
    start, grads = random_tree(0, shapes=SHAPES), random_tree(1, shapes=SHAPES)
    params, state = place(start, mesh, whole), tx.init(place(start, mesh))
    layout = jax.tree.map(lambda x: x.sharding, (params, state))
    params, state = jax.jit(jitted(tx), out_shardings=layout)(
        params, state, place(grads, mesh, whole)
    )
    assert device_bytes(state) < 0.27 * nbytes(state)
    assert device_bytes(params) == nbytes(params)
    chex.assert_trees_all_close(params, jitted(tx)(start, tx.init(start), grads)[0], atol=5e-3)


WITH_METADATA = {
    "int8": gradtx.adamw(0.01, storage="int8"),
    "adafactor": gradtx.adafactor(0.01),
    "normuon": gradtx.muon(0.01, normuon=True, storage="bfloat16"),
    "shampoo": gradtx.shampoo(0.01),
}


@each_kind
@pytest.mark.parametrize("name", WITH_METADATA)
def test_nnx_sharding_metadata(kind, name):
    nnx, tx = import_nnx(), WITH_METADATA[name]

    def trained(context, metadata):
        with context:
            kernel = nnx.Param(random_tree(0, shapes=(128, 128)), **metadata)
            model, grads = (
                nnx.Dict(kernel=x)
                for x in (kernel, nnx.Param(random_tree(1, shapes=(128, 128)), **metadata))
            )
            optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
            nnx.jit(lambda optimizer, *args: optimizer.update(*args))(
                optimizer, model, nnx.state(grads)
            )
        return model["kernel"][...], optimizer.opt_state

    kernel, state = trained(jax.set_mesh(mesh_of(kind)), {"out_sharding": ("x", "y")})
    np.testing.assert_allclose(kernel, trained(contextlib.nullcontext(), {})[0], atol=1e-3)
    assert name in ("adafactor", "shampoo") or device_bytes(state) < 0.27 * nbytes(state)


@pytest.mark.parametrize("name", WITH_METADATA)
def test_linen_partitioned(name):
    tx, mesh = WITH_METADATA[name], mesh_of(AUTO)
    model = nn.Dense(128, kernel_init=nn.with_partitioning(nn.initializers.normal(), ("x", "y")))

    def start():
        params = model.init(KEY, jnp.ones((1, 128)))
        return params, tx.init(params)

    def update(carry):
        return step(tx, *carry, carry[0])[:2]

    layout = nn.get_sharding(jax.eval_shape(start), mesh)
    params, state = jax.jit(update, out_shardings=layout)(jax.jit(start, out_shardings=layout)())
    chex.assert_trees_all_close(params, update(start())[0], atol=1e-3)
    assert name in ("adafactor", "shampoo") or device_bytes(state) < 0.3 * nbytes(state)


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


@each_kind
def test_zero_1_shares_out_the_orthogonalisation(kind):
    tx, mesh = gradtx.muon(0.1, routing={"*": "matrix"}), mesh_of(kind, (4, 1))
    start = random_tree(shapes=(8, 64, 128))
    params, state = place(start, mesh, P()), tx.init(place(start, mesh, P("x")))
    sharded = jax.jit(jitted(tx), out_shardings=(params.sharding, None)).lower(
        params, state, params
    )
    alone = jitted(tx).lower(start, tx.init(start), start)
    assert (
        sharded.compile().cost_analysis()["flops"] < 0.3 * alone.compile().cost_analysis()["flops"]
    )
