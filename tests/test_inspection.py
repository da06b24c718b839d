"""`metrics`, `describe` and `inject_hyperparams`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.frameworks import each_framework
from tests.helpers import first_update, random_tree, repeat, run, step

INNER = gradtx.chain(gradtx.clip_by_global_norm(1), gradtx.adam(lambda count: 1 + count))


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (INNER, {"step": 4, "learning_rate": 4}),
        (
            gradtx.chain(gradtx.scale(2), gradtx.freeze(INNER, "b")),
            {"step": 4, "learning_rate": 4, "grad_norm": 6},
        ),
        (optax.chain(optax.zero_nans(), INNER), {"step": 4, "learning_rate": 4}),
        (gradtx.chain(optax.MultiSteps(INNER, 2)), {"step": 2, "learning_rate": 2}),
        (
            gradtx.average_params(gradtx.skip_nonfinite(gradtx.accumulate(INNER, 2))),
            {"step": 2, "learning_rate": 2, "skipped_steps": 0, "skipped_in_a_row": 0},
        ),
    ],
)
def test_metrics_under_jit_through_any_nesting(lenient, tx, expected):
    grads = {"a": jnp.array(3.0), "b": jnp.array(4.0)}
    state = run(tx, grads, repeat(grads, 4))[1]
    assert jax.jit(gradtx.metrics)(state) == {"grad_norm": 5} | expected


def test_describe_works_on_shapes_alone(capsys):
    def shape(*dims, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(dims, dtype)

    params = {"base": shape(10**6, 10**5), "w": shape(256, 128), "b": shape(4, dtype=jnp.float32)}
    rules = {"big": gradtx.adafactor(weight_decay_rate=0.1), "rest": optax.adam(1)}
    gradtx.describe(
        gradtx.freeze(gradtx.partition(rules, {"w": "big", "*": "rest"}), "base"), params
    )
    _, b, base, w, total = (line.split() for line in capsys.readouterr().out.splitlines())
    assert b == ["b", "float32[4]", "rest:", "foreign", "-", "32"]
    assert base[2:] == ["frozen", "-", "0"]
    assert w[-2:] == ["0.1", f"{4 * (256 + 128 + 256 * 128):,}"]
    assert total[:3] == ["100,000,032,772", "parameters,", "32,772"]


@each_framework
def test_describe_shows_the_same_paths_in_every_framework(train, capsys):
    gradtx.describe(gradtx.adam(1), train(gradtx.sgd(1), 0)[0])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:-1]]
    assert sorted(row[0].rpartition("/")[0] for row in rows) == ["head", "head", "hidden", "hidden"]
    assert sorted(int(row[-1].replace(",", "")) for row in rows) == [16, 256, 512, 1024]


def test_injected_adam_on_bfloat16():
    one = jnp.ones(2, jnp.bfloat16)
    np.testing.assert_array_equal(
        first_update(gradtx.inject_hyperparams(gradtx.adam)(0.125), one, one), -0.125
    )


@pytest.mark.parametrize("factory", [gradtx.adamw, optax.adamw])
def test_injection_leaves_a_mask_function_alone(factory):
    settings = {"weight_decay": 0.5, "mask": lambda p: jax.tree.map(lambda x: x.ndim > 1, p)}
    params, series, rate = (
        random_tree(0),
        random_tree(1, steps=5),
        gradtx.linear_schedule(0.1, 0, 8),
    )
    final, state, _ = run(gradtx.inject_hyperparams(factory)(rate, **settings), params, series)
    chex.assert_trees_all_close(final, run(factory(rate, **settings), params, series)[0], atol=1e-5)
    assert state.hyperparams["learning_rate"] == rate(4)


def test_a_changed_hyperparameter_takes_effect():
    def factory(rate, **settings):
        return gradtx.accumulate(gradtx.sgd(rate, **settings), 1)

    tx = gradtx.masked(gradtx.inject_hyperparams(factory)(1, momentum=0.0), "a")
    params = {"a": jnp.zeros(()), "b": jnp.zeros(())}
    state, jitted = tx.init(params), jax.jit(step, static_argnums=0)
    for rate in (1.0, 0.25):
        state.hyperparams["rate"] = rate
        params, state, _ = jitted(tx, params, state, {"a": 1.0, "b": 1.0})
    assert params == {"a": -1.25, "b": 0}
    state.hyperparams["lr"] = 0.1
    with pytest.raises(ValueError, match=r"must hold \['momentum', 'rate'\]"):
        tx.update(params, state)


def test_sizes_are_not_injected():
    state = gradtx.inject_hyperparams(gradtx.adafactor, "eps")(0.1).init(jnp.ones(2))
    assert sorted(state.hyperparams) == [
        "clipping_threshold",
        "decay_offset",
        "decay_rate",
        "learning_rate",
    ]


def test_each_of_several_injections_can_be_set_and_so_can_all():
    rules = {label: gradtx.inject_hyperparams(gradtx.sgd)(1.0) for label in "xy"}
    tx, ones = gradtx.partition(rules, {"a": "x", "b": "y"}), {"a": 1.0, "b": 1.0}
    state = tx.init(ones)
    state.hyperparams["learning_rate"] = 0
    assert tx.update(ones, state)[0] == {"a": 0, "b": 0}
    state.hyperparams["learning_rate/y"] = 0.5
    assert tx.update(ones, state)[0] == {"a": 0, "b": -0.5}
    assert dict(state.hyperparams) == {"learning_rate/x": 0, "learning_rate/y": 0.5}
    with pytest.raises(ValueError, match=r"Read one of \['learning_rate/x'"):
        state.hyperparams["learning_rate"] *= 2


HALF = gradtx.sgd(0.5)


@pytest.mark.parametrize(
    "tx",
    [
        gradtx.chain(HALF, gradtx.scale(0.25)),
        gradtx.chain(
            gradtx.skip_nonfinite(HALF), gradtx.scale(lambda count: count.astype(float) / 12)
        ),
        gradtx.chain(gradtx.accumulate(HALF, 2), gradtx.scale(0.5), gradtx.scale(0.5)),
    ],
)
def test_the_reported_rate_is_the_one_that_the_weights_feel(tx):
    _, state, updates = run(tx, 0.0, jnp.ones(4))
    assert gradtx.metrics(state)["learning_rate"] == -updates[-1] == 0.125


@pytest.mark.parametrize(
    "later", [optax.contrib.reduce_on_plateau(), gradtx.inject_hyperparams(gradtx.scale)(0.1)]
)
@pytest.mark.parametrize("library", [gradtx, optax])
def test_a_rate_that_a_later_stage_may_change_has_another_name(library, later):
    tx = library.chain(HALF, later)
    with jax.numpy_dtype_promotion("standard"):
        _, state = tx.update(1.0, tx.init(1.0), value=1.0)
    assert gradtx.metrics(state) == {"step": 1, "base_learning_rate": 0.5}
