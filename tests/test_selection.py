"""Masks, frozen leaves and partitions."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import adam, chain, declare, freeze, masked, partition, sgd
from tests.frameworks import each_framework
from tests.helpers import first_update, random_tree, run, state_size

ONES = {
    "body": {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)},
    "head": {"kernel": jnp.ones((2, 1))},
}


def steps(tx, grads=ONES):
    """One entry of the first update of body/bias, body/kernel and head/kernel."""
    return [round(float(x.ravel()[0]), 5) for x in jax.tree.leaves(first_update(tx, ONES, grads))]


@pytest.mark.parametrize(
    "mask",
    [
        "*/kernel",
        "!*/bias",
        ["body/kernel", "head"],
        ["*", "!body/bias"],
        {"body": {"kernel": True, "bias": np.False_}, "head": True},
        lambda params: jax.tree.map(lambda p: jnp.asarray(p.ndim > 1), params),
    ],
)
def test_each_way_to_choose_leaves(mask):
    assert steps(masked(sgd(1), mask)) == [0, -1, -1]
    assert steps(freeze(sgd(1), mask)) == [-1, 0, 0]
    tx = gradtx.adamw(1, weight_decay=1, mask=mask)
    chex.assert_trees_all_close(
        jax.jit(first_update, static_argnums=0)(tx, ONES, ONES), first_update(tx, ONES, ONES)
    )
    assert steps(tx) == [-1, -2, -2]


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (masked(declare(optax.sgd(1), "step"), "head"), [0, 0, -1]),
        (masked(sgd(1), False), [0, 0, 0]),
        (masked(gradtx.scale(2), "head"), [1, 1, 2]),
        (masked(declare(gradtx.scale(-1), "gradient"), "head"), [1, 1, -1]),
        (masked(declare(optax.clip(0.5), "gradient"), "head"), [1, 1, 0.5]),
        (chain(masked(gradtx.scale(2), "head"), sgd(1)), [-1, -1, -2]),
        (chain(masked(sgd(2), "head"), masked(sgd(3), "body/bias")), [-3, 0, -2]),
        (chain(masked(sgd(2), "head"), declare(optax.zero_nans(), "gradient")), [0, 0, -2]),
        (
            chain(masked(sgd(2), "head"), gradtx.scale(gradtx.linear_schedule(0.25, 0, 5))),
            [0, 0, -0.5],
        ),
        (chain(optax.apply_every(1), masked(sgd(2), "head")), [0, 0, -2]),
        (
            chain(
                optax.masked(optax.clip(1), {"body": True, "head": False}), masked(sgd(2), "head")
            ),
            [0, 0, -2],
        ),
        (chain(masked(optax.sgd(2), "head"), masked(optax.sgd(3), "body")), [-3, -3, -2]),
        (chain(masked(sgd(2), "head"), masked(optax.sgd(3), "body")), [-3, -3, -2]),
        (chain(masked(optax.clip(0.5), "head"), sgd(1)), [-1, -1, -0.5]),
        (chain(gradtx.clip(1), gradtx.scale(-1), masked(sgd(2), "head")), [0, 0, 2]),
        (masked(chain(gradtx.clip(1), gradtx.scale(-1)), "head"), [0, 0, -1]),
        (masked(optax.set_to_zero(), "head"), [1, 1, 0]),
        (masked(declare(optax.MultiSteps(optax.sgd(1), 1), "step"), "head"), [0, 0, -1]),
        (chain(masked(optax.set_to_zero(), "head"), optax.sgd(1)), [-1, -1, 0]),
        (masked(masked(sgd(1), "*/kernel"), "body"), [0, -1, 0]),
        (masked(gradtx.accumulate(sgd(1), 1), "head"), [0, 0, -1]),
        (gradtx.skip_nonfinite(masked(sgd(1), "head")), [0, 0, -1]),
        (
            partition({"a": freeze(sgd(1), "*/kernel"), "b": sgd(2)}, {"body": "a", "head": "b"}),
            [-1, 0, -2],
        ),
        (partition({0: sgd(1), 1: optax.set_to_zero()}, {"*/bias": 1, "*": 0}), [0, -1, -1]),
        (partition({0: sgd(2), 1: gradtx.scale(-1)}, {"*/bias": 1, "*": 0}), [-1, -2, -2]),
    ],
)
def test_left_out_leaves_pass_through_stages_and_stay_put_under_optimizers(lenient, tx, expected):
    assert steps(tx) == expected


@pytest.mark.parametrize(
    "build",
    [
        lambda clip, tx: freeze(chain(clip, tx), "frozen"),
        lambda clip, tx: chain(clip, freeze(tx, "frozen")),
        lambda clip, tx: chain(clip, masked(tx, "trained")),
        lambda clip, tx: gradtx.skip_nonfinite(
            chain(clip, gradtx.accumulate(freeze(tx, "frozen"), 1))
        ),
    ],
)
@pytest.mark.parametrize("library", [gradtx, optax])
def test_frozen_leaf_has_no_update_and_no_part_in_the_norm(build, library):
    tx = build(library.clip_by_global_norm(1), chain(gradtx.add_decayed_weights(0.25), sgd(1)))
    updates = first_update(tx, {"frozen": 1.0, "trained": 1.0}, {"frozen": 100.0, "trained": 0.5})
    assert updates == {"frozen": 0, "trained": -0.75}


def test_a_lora_fine_tune_pays_for_its_adapters_alone():
    shapes = {"layer": {"kernel": (64, 64), "lora_a": (64, 2), "lora_b": (2, 64)}}
    params = random_tree(0, jnp.bfloat16, shapes=shapes)
    state = freeze(gradtx.adamw(0.1), "!*lora*").init(params)
    assert state_size(state) == 3 * 256  # Two moments and the exact weights.


def test_partition_equals_optax(x64):
    labels = {"hidden": {"kernel": "a", "bias": "b"}, "gain": "b"}

    def train(library):
        clipped = library.chain(library.clip_by_global_norm(0.5), library.sgd(0.1, 0.9))
        tx = library.partition({"b": clipped, "a": library.adam(0.1)}, labels)
        return run(tx, random_tree(0), random_tree(1, steps=20))[0]

    chex.assert_trees_all_close(train(gradtx), train(optax), rtol=1e-10)


@each_framework
def test_the_same_globs_work_in_every_framework(train):
    tx = partition(
        {"still": sgd(0), "rest": freeze(adam(0.1), "hidden/b*")}, {"head": "still", "*": "rest"}
    )
    start, (end, state, _) = train(tx, 0)[0], train(tx, 2)
    pairs = zip(jax.tree.leaves(start), jax.tree.leaves(end), strict=True)
    assert [a.size for a, b in pairs if (a != b).any()] == [4 * 32]
    assert state_size(state) == 2 * 4 * 32
    assert gradtx.metrics(state)["learning_rate/rest"] == np.float32(0.1)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (freeze(sgd(1), "tail"), "^freeze: the glob 'tail' matches no leaf"),
        (
            masked(sgd(1), lambda p: jax.tree.map(lambda _: "frozen", p)),
            "mask for 'body/bias' is 'frozen'",
        ),
        (masked(sgd(1), lambda p: jax.tree.map(lambda x: x > 0, p)), "one for the whole leaf"),
        (
            partition({"a": sgd(1), "b": sgd(2)}, {"*": "a"}),
            "^partition: no leaf has the label 'b'",
        ),
        (partition({"a": sgd(1)}, {"body": "a", "head": "c"}), "label 'c' of 'head/kernel'"),
        (partition({"a": sgd(1)}, {"body*": "a"}), "no label for 'head/kernel'"),
        (chain(masked(sgd(1), "body"), masked(sgd(1), "*/kernel")), "two learning.* 'body/kernel'"),
    ],
)
def test_bad_choices(tx, message):
    with pytest.raises(ValueError, match=message):
        tx.init(ONES)
