"""Moments in bfloat16 and int8."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradtx
from gradtx._precision.storage import format_for
from tests.frameworks import each_framework
from tests.helpers import first_update, nbytes, random_tree, repeat, run, step
from tests.registry import each_stateful_optimizer

narrow = pytest.mark.parametrize("storage", ["bfloat16", "int8"])
SHAPE = (64, 64)
ERROR = {"bfloat16": 2**-7, "int8": 2**-3}


def constant_run(tx, params, state, grads, steps):
    """The state and the last update after `steps` equal gradients."""

    def body(carry, _):
        return tx.update(grads, carry[0], params)[::-1], None

    return jax.lax.scan(body, (state, jnp.zeros_like(params)), length=steps)[0]


@narrow
@pytest.mark.parametrize("squares", [False, True])
@pytest.mark.parametrize("shape", [SHAPE, (4099,), (67, 71), (3, 3, 24, 20), (2, 2051)])
def test_round_trip_is_close_and_stable_at_any_scale(storage, squares, shape):
    x = random_tree(shapes=shape)
    x, layout = (x**2 if squares else x), format_for(x, storage, squares)
    trip = jax.jit(lambda x, count: layout.decode(layout.encode(x, (count, 0))))

    @given(st.integers(-28, 36), st.integers(0, 2**31 - 1))
    def check(exponent, count):
        size = np.float32(10.0**exponent)
        back = trip(x * size, count)
        np.testing.assert_allclose(back / size, x, rtol=ERROR[storage], atol=2e-4)
        np.testing.assert_array_equal(trip(back, count // 2), back)

    check()
    np.testing.assert_array_equal(trip(0 * x, 1), 0)
    for bad in (np.inf, np.nan, np.uint32(0x7FFFFFFF).view("f4")):
        np.testing.assert_array_equal(trip(x.at[0].set(bad), 1)[0], bad)


@narrow
@pytest.mark.parametrize("factor", [0.01, 100])
def test_second_moment_follows_a_hundredfold_change(storage, factor):
    params, grads = jnp.zeros(SHAPE), 1 + abs(random_tree(shapes=SHAPE))
    changed = grads.at[::2, ::2].multiply(factor)  # Each block keeps entries that do not change.
    results = []
    for tx in (gradtx.adam(1), gradtx.adam(1, storage=storage)):
        state, _ = constant_run(tx, params, tx.init(params), grads, 1000)
        state, early = constant_run(tx, params, state, changed, 2000)
        results.append([early, constant_run(tx, params, state, changed, 10_000)[1]])
    ratio = np.divide(results[1], results[0])[:, ::2, ::2]
    np.testing.assert_allclose(ratio[0].mean(), 1, atol=ERROR[storage])  # While it moves.
    np.testing.assert_allclose(ratio[1].mean(), 1, atol=0.03)
    np.testing.assert_allclose(ratio, 1, atol=0.35)


@narrow
def test_an_entry_far_below_its_neighbours_takes_no_outsized_step(storage):
    sizes = 10 ** np.random.default_rng(0).uniform(-12, 3, SHAPE)
    series = jnp.float32(sizes) * (1 + random_tree(steps=200, shapes=SHAPE))
    series = series.at[50:150, ::4].set(0).at[100, 1::4].multiply(1e4)
    wide, packed = (
        run(gradtx.adam(1, eps=0, storage=s), series[0], series)[2] for s in ("float32", storage)
    )
    assert (abs(packed).max(0) < 1.6 * abs(wide).max(0)).all()


@pytest.mark.parametrize(
    ("storage", "dtype", "size"),
    [
        (jnp.bfloat16, jnp.float32, 4),
        (np.int8, jnp.float32, 2.13),
        ("int8", jnp.bfloat16, 4.13),
        (np.dtype("f4"), jnp.float32, 8),
    ],
)
def test_describe_reports_the_bytes_per_parameter(storage, dtype, size, capsys):
    params = {
        "kernel": jax.ShapeDtypeStruct((1001, 2048), dtype),
        "bias": jax.ShapeDtypeStruct((2048,), dtype),
    }
    gradtx.describe(gradtx.adamw(1, storage=storage), params)
    assert capsys.readouterr().out.endswith(f"{size:.2f} per parameter.\n")


def test_small_leaves_stay_float32():
    params = random_tree(0, jnp.bfloat16)
    chex.assert_trees_all_equal(
        gradtx.adam(1, storage="int8").init(params), gradtx.adam(1).init(params), strict=True
    )


@pytest.mark.parametrize("storage", ["float16", "8bit", None, 8, jnp.uint8])
def test_other_formats_are_refused(storage):
    with pytest.raises(
        ValueError, match=r"^adam: storage must be one of 'float32', 'bfloat16', 'int8'"
    ):
        gradtx.adam(1, storage=storage)


@narrow
@each_stateful_optimizer
def test_every_optimizer_stays_near_its_float32_run(entry, storage):
    params = random_tree(0, shapes=SHAPE)
    series = random_tree(2, shapes=SHAPE) + random_tree(1, steps=20, shapes=SHAPE)
    wide, packed = (
        run(entry.with_moments(storage=s), params, series) for s in ("float32", storage)
    )
    assert nbytes(packed[1]) < nbytes(wide[1])
    error = np.linalg.norm(packed[0] - wide[0]) / np.linalg.norm(wide[0] - params)
    assert error < {"bfloat16": 0.05, "int8": 0.2}[storage]


def total(leaf, state):
    state.total += leaf.direction
    return state.total


@narrow
def test_a_users_rule_gets_unbiased_storage(storage):
    tx = gradtx.lift(total, state={"total": gradtx.Moment()}, storage=storage)
    state, update = constant_run(
        tx, jnp.zeros(SHAPE), tx.init(jnp.zeros(SHAPE)), jnp.ones(SHAPE), 3000
    )
    assert nbytes(state) < 2.1 * update.size
    np.testing.assert_allclose(update.mean(), 3000, rtol=0.01)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("rate", [1e-5, 1e-3, 0.1])
def test_two_bytes_of_compensation_follow_the_exact_sum(dtype, rate):
    start = random_tree(0, dtype, shapes=SHAPE).at[0].set(0).at[1].set(-jnp.inf)
    grads = jnp.sign(random_tree(1, shapes=SHAPE))
    final, state, _ = run(gradtx.sgd(rate, 0.0, storage="int8"), start, repeat(grads, 500))
    assert state.exact.dtype == jnp.uint16
    exact = np.float64(start) - 500 * rate * np.float64(grads)
    np.testing.assert_allclose(
        np.float64(final), exact, rtol=float(jnp.finfo(dtype).eps), atol=0.02 * rate + 6e-5
    )


@narrow
def test_a_skipped_step_leaves_packed_state_bit_for_bit(storage):
    tx = gradtx.skip_nonfinite(gradtx.adamw(0.01, storage=storage))
    series = random_tree(1, steps=3, shapes=SHAPE)
    params, state, _ = run(tx, random_tree(0, jnp.bfloat16, shapes=SHAPE), series)
    new_params, new_state, _ = step(tx, params, state, series[0] * jnp.nan)
    old, new = (s.stages["0_skip_nonfinite"]["inner"] for s in (state, new_state))
    chex.assert_trees_all_equal((params, old), (new_params, new))


def test_a_meta_gradient_through_packed_state_is_refused_rather_than_zero():
    def moved(decay):
        return first_update(
            gradtx.ewa(decay, storage="int8"), jnp.ones(SHAPE), jnp.ones(SHAPE)
        ).sum()

    # The leak check takes the traceback of an error for a leak.
    with jax.check_tracer_leaks(False), pytest.raises(ValueError, match="Pass storage='float32'"):
        jax.grad(moved)(0.5)


@each_framework
def test_trains_in_every_framework(train):
    _, state, losses = train(gradtx.adamw(3e-3, storage="int8"), 60, jnp.bfloat16, width=1024)
    assert {"uint8", "uint16"} < {x.dtype.name for x in jax.tree.leaves(state)}
    assert losses[-1] < 0.3 * losses[0]
