"""Meshes of CPU devices."""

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
from tests.registry import OPTIMIZERS, each_optimizer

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


@each_optimizer
@pytest.mark.parametrize(
    ("kind", "shape"), [(AUTO, (2, 2)), (EXPLICIT, (4, 1))], ids=["auto", "explicit"]
)
def test_every_optimizer_gives_the_single_device_result(x64, entry, kind, shape):
    state, first = assert_same_result(entry.with_moments(), kind, shape, 1e-5)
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


def assert_moments_are_split(state):
    moments = [x for x in jax.tree.leaves(state) if x.shape == (128, 128)]
    assert device_bytes(moments) == nbytes(moments) / 4 > 0


WITH_METADATA = {
    "int8": gradtx.adamw(0.01, storage="int8"),
    "adafactor": gradtx.adafactor(0.01, momentum=0.9),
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
    assert_moments_are_split(state)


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
    assert_moments_are_split(state)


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


@each_kind
@pytest.mark.parametrize(("shape", "devices"), [((257, 32), 4), ((128, 128), 16)])
def test_int8_works_where_the_exponents_cannot_be_split(kind, shape, devices):
    tx, grads = gradtx.adam(0.1, storage="int8"), random_tree(shapes=shape)
    sharded = place(grads, mesh_of(kind, (devices, 1)), P(None, "x"))
    found, expected = (jitted(tx)(x, tx.init(x), x)[0] for x in (sharded, grads))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "tx",
    [
        gradtx.adafactor(0.1),
        gradtx.chain(gradtx.clip_by_global_norm(1), gradtx.cautious(), gradtx.lamb(0.1)),
        gradtx.prodigy(storage="int8"),
    ],
)
def test_jit_may_partition_arrays_that_show_no_mesh(tx):
    params = random_tree(shapes={"w": (128, 128), "b": (128,)})
    split = NamedSharding(mesh_of(AUTO, (4, 1)), P("x"))
    partitioned = jax.jit(lambda x: first_update(tx, x, x), in_shardings=split)
    found = partitioned.lower(jax.eval_shape(lambda: params)).compile()(
        jax.device_put(params, split)
    )
    chex.assert_trees_all_close(jax.device_get(found), first_update(tx, params, params), rtol=1e-3)


@each_kind
def test_accumulation_with_zero_1(kind):
    tx = gradtx.accumulate(gradtx.chain(optax.trace(0.5), gradtx.adamw(0.1)), 2)
    mesh, start = mesh_of(kind, (4, 1)), random_tree(shapes=(8, 4))
    params, series = (
        place(start, mesh, P()),
        place(random_tree(1, steps=4, shapes=(8, 4)), mesh, P()),
    )
    carry = params, tx.init(place(start, mesh, P("x")))
    advance = jax.jit(jitted(tx), out_shardings=jax.tree.map(lambda x: x.sharding, carry))
    for grads in series:
        carry = advance(*carry, grads)
    np.testing.assert_allclose(carry[0], run(tx, start, jax.device_get(series))[0], atol=1e-6)


@pytest.mark.parametrize("make", [gradtx.adamw, gradtx.adafactor, gradtx.muon, gradtx.prodigy])
def test_params_with_a_reduced_spec(make):
    tx, start = gradtx.chain(gradtx.clip_by_global_norm(1), make(0.1)), random_tree(shapes=(4, 4))
    batch = random_tree(1, shapes=(8, 4))

    @jax.jit
    def advance(params, state, batch):
        grads = jax.grad(lambda w: jnp.sum((batch @ w) ** 2))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    with jax.set_mesh(mesh := mesh_of(EXPLICIT, (4, 1))):
        params = place(start, mesh, P(reduced={"x"}))
        found, state = advance(params, first := tx.init(params), place(batch, mesh, P("x")))
        assert jax.tree.map(jax.typeof, (found, state)) == jax.tree.map(jax.typeof, (params, first))
    np.testing.assert_allclose(found, advance(start, tx.init(start), batch)[0], atol=1e-4)


@pytest.mark.parametrize(
    "tx", [gradtx.adam(1, storage="int8"), gradtx.adafactor(), gradtx.prodigy()]
)
def test_init_on_params_in_host_memory(tx):
    params = random_tree(0, jnp.bfloat16, shapes=(128, 128))
    host = NamedSharding(mesh_of(AUTO, (4, 1)), P("x"), memory_kind="pinned_host")
    found = jax.jit(tx.init)(jax.device_put(params, host))
    chex.assert_trees_all_equal(jax.device_get(found), jax.device_get(tx.init(params)))


def test_linen_finds_a_sharding_for_int8_exponents_that_cannot_be_split():
    tx, mesh = gradtx.adam(1, storage="int8"), mesh_of(AUTO, (4, 1))

    def start():
        return tx.init(nn.Partitioned(jnp.ones((257, 32)), (None, "x")))

    state = jax.jit(start, out_shardings=nn.get_sharding(jax.eval_shape(start), mesh))()
    assert device_bytes(state) < 0.31 * nbytes(state)


@pytest.mark.parametrize(
    "tx", [gradtx.adafactor(momentum=0.9), gradtx.freeze(gradtx.muon(1, storage="int8"), "*/bias")]
)
def test_the_shardings_of_the_state_follow_from_those_of_abstract_params(tx):
    params = place(random_tree(shapes=SHAPES), mesh_of(AUTO))
    abstract = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), params
    )
    layout, state = jax.jit(tx.init).lower(abstract).compile().output_shardings, tx.init(params)
    assert_same_sharding(jax.device_put(state, layout), state)
    assert_same_sharding(tx.init(abstract), state)
