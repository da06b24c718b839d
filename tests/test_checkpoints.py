"""Resuming through Orbax and Flax's msgpack."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from tests import stored
from tests.frameworks import each_framework
from tests.helpers import at, random_tree, step
from tests.registry import each_optimizer

jitted = jax.jit(step, static_argnums=0)


def through_msgpack(tree, target, _):
    return serialization.from_bytes(target, serialization.to_bytes(tree))


def through_orbax(tree, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", target)


each_way = pytest.mark.parametrize("through", [through_msgpack, through_orbax])


def advance(tx, params, state, steps, put=lambda grads: grads):
    series = random_tree(1, steps=8, shapes=stored.LARGE)
    for k in steps:
        params, state, _ = jitted(tx, params, state, put(at(series, k)))
    return params, state


@each_optimizer
def test_resuming_mid_accumulation_with_stochastic_rounding_is_bit_exact(entry, tmp_path):
    tx = gradtx.accumulate(entry.with_moments(storage="int8"), 2)
    start = random_tree(0, jnp.bfloat16, shapes=stored.LARGE)
    halfway = advance(tx, start, tx.init(start), range(3))
    expected = advance(tx, *halfway, range(3, 6))
    for through in (through_msgpack, through_orbax):
        restored = through(halfway, (start, tx.init(start)), tmp_path)
        chex.assert_trees_all_equal(advance(tx, *restored, range(3, 6)), expected)


@each_framework
def test_the_state_of_every_framework_survives_orbax(train, tmp_path):
    tx = gradtx.skip_nonfinite(gradtx.chain(gradtx.clip(1), gradtx.muon(0.01, storage="int8")))
    state, fresh = (train(tx, steps, jnp.bfloat16, 1024)[1] for steps in (2, 0))
    chex.assert_trees_all_equal(through_orbax(state, fresh, tmp_path), state)


@pytest.mark.parametrize("storage", ["float32", "bfloat16", "int8"])
def test_state_restores_onto_another_mesh(storage, tmp_path):
    def placer(shape, spec):
        mesh = jax.make_mesh(shape, ("x", "y"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
        layout = {"kernel": NamedSharding(mesh, spec), "bias": NamedSharding(mesh, P())}
        return lambda tree: jax.device_put(tree, layout)

    tx, start = gradtx.adamw(0.1, storage=storage), random_tree(0, shapes=stored.LARGE)
    old, new = placer((4, 1), P("x")), placer((2, 2), P("y", "x"))
    halfway = advance(tx, old(start), tx.init(old(start)), range(3), old)
    restored = through_orbax(halfway, (new(start), tx.init(new(start))), tmp_path)
    assert jax.tree.leaves(restored[1].stages["1_scale_by_rms"]["nu"]["kernel"])[
        0
    ].sharding.spec == P("y", "x")
    expected = advance(tx, *halfway, range(3, 6), old)[0]
    chex.assert_trees_all_close(advance(tx, *restored, range(3, 6), new)[0], expected, atol=1e-6)


@each_way
@pytest.mark.parametrize(
    ("saved", "shapes", "wanted"),
    [
        (gradtx.adam(1), stored.LARGE | {"bias": (1,)}, gradtx.adam(1)),
        (gradtx.adam(1), {"w": (64, 64), "bias": (3,)}, gradtx.adam(1)),
        (gradtx.adamax(1), stored.LARGE, gradtx.adam(1)),
        (gradtx.adam(1), stored.LARGE, gradtx.rmsprop(1)),
        (gradtx.sgd(1, 0.9), stored.LARGE, gradtx.sgd_momentum(1)),
        (gradtx.rmsprop(1, centered=True), stored.LARGE, gradtx.rmsprop(1)),
        (gradtx.adam(1, storage="int8"), stored.LARGE, gradtx.adam(1)),
        (gradtx.adam(1, storage="bfloat16"), stored.LARGE, gradtx.adam(1)),
        (gradtx.adam(1, storage="bfloat16"), stored.LARGE, gradtx.adam(1, storage="int8")),
        (gradtx.muon(1, routing={"kernel": "adamw"}), stored.LARGE, gradtx.muon(1)),
    ],
)
def test_the_wrong_state_is_an_error(through, saved, shapes, wanted, tmp_path):
    params, state = random_tree(shapes=stored.LARGE), saved.init(random_tree(shapes=shapes))
    with pytest.raises(ValueError, match=r"(?i)match|another|not compatible"):
        wanted.update(params, through(state, wanted.init(params), tmp_path), params)


@pytest.mark.parametrize("name", stored.CASES)
def test_stored_checkpoints_open_whole_and_continue(name):
    tx, shapes, dtype = stored.CASES[name]
    data, start = (
        (stored.FOLDER / f"{name}.msgpack").read_bytes(),
        random_tree(0, dtype, shapes=shapes),
    )
    saved = serialization.from_bytes(
        {"params": start, "state": tx.init(start), "later": start}, data
    )
    chex.assert_trees_all_equal(
        serialization.to_state_dict(saved), serialization.msgpack_restore(data)
    )
    later = stored.resume(name, saved["params"], saved["state"])
    moved, error = (
        np.linalg.norm(
            np.hstack(
                [
                    (np.float64(a) - np.float64(b)).ravel()
                    for a, b in zip(*map(jax.tree.leaves, (x, saved["later"])), strict=True)
                ]
            )
        )
        for x in (saved["params"], later)
    )
    assert error < 0.01 * moved


def test_a_restored_state_can_be_read():
    tx, params = gradtx.skip_nonfinite(gradtx.average_params(gradtx.sgd(1))), jnp.ones(2)
    params, state, _ = step(tx, params, tx.init(params), params)
    restored = through_msgpack(state, state, None)
    assert gradtx.metrics(restored) == gradtx.metrics(state)
    np.testing.assert_array_equal(gradtx.eval_params(restored, params), 0)


def test_a_pickled_state_finds_its_class_where_format_1_names_it():
    assert pickle.loads(b"cgradtx._core.stage\nChainState\n.") is gradtx.ChainState


def test_a_checkpoint_without_exact_weights_resumes_by_the_step_in_the_changelog():
    def descend(leaf, state):
        state.mu = 0.5 * state.mu + leaf.direction
        return -1e-3 * state.mu

    old, tx = (
        gradtx.lift(descend, kind=kind, state={"mu": gradtx.Moment()})
        for kind in ("gradient", "step")
    )
    params = {"w": jnp.ones(2, jnp.bfloat16)}
    saved = old.update(params, old.init(params), params)[1]
    state = through_msgpack(saved, tx.init(params)._replace(exact=None), None)
    state = state._replace(exact=tx.init(params).exact)
    np.testing.assert_allclose(tx.update(params, state, params)[1].exact["w"], 0.9985)
