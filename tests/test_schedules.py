import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx

STEPS = np.arange(60)
CALLS = [
    ("constant_schedule", (0.3,)),
    ("linear_schedule", (1.0, 0.1, 20)),
    ("linear_schedule", (0.0, 2.0, 20, 7)),
    ("exponential_decay", (1.0, 7, 0.5)),
    ("exponential_decay", (1.0, 7, 0.5, 4, True, 0.05)),
    ("exponential_decay", (1.0, 10, 1.5, 0, False, 3.0)),
    ("cosine_decay_schedule", (2.0, 40)),
    ("cosine_decay_schedule", (2.0, 40, 0.1, 0.7)),
    ("warmup_constant_schedule", (0.0, 1.0, 9)),
    ("warmup_cosine_decay_schedule", (0.0, 1.0, 10, 50)),
    ("warmup_cosine_decay_schedule", (0.1, 1.0, 10, 50, 0.2, 2.0)),
]


@pytest.mark.parametrize(("name", "args"), CALLS)
def test_equals_optax_and_is_a_value(lenient, x64, name, args):
    ours = getattr(gradtx, name)(*args)
    np.testing.assert_allclose(ours(STEPS), getattr(optax, name)(*args)(STEPS), atol=1e-12)
    assert len({ours, pickle.loads(pickle.dumps(ours)), getattr(gradtx, name)(*args)}) == 1
    assert gradtx.adam(ours) == gradtx.adam(getattr(gradtx, name)(*args))


def test_warmup_stable_decay():
    schedule = gradtx.warmup_stable_decay_schedule(0, 2, 10, 20, 16, 0.4)
    expected = np.interp(STEPS, [0, 10, 30, 46], [0, 2, 2, 0.4])
    np.testing.assert_allclose(schedule(STEPS), expected, rtol=1e-6)


def test_joined_parts_count_from_their_own_start():
    parts = [gradtx.linear_schedule(0, 1, 10), lambda step: 1 / jnp.sqrt(step + 1), lambda _: 0.1]
    ours, theirs = (library.join_schedules(parts, [10, 30]) for library in (gradtx, optax))
    np.testing.assert_allclose(ours(STEPS), theirs(STEPS), rtol=1e-6)
    assert ours(13) == jax.jit(ours)(13) == 0.5


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (gradtx.linear_schedule(0, 1, 0), [1, 1, 1]),
        (gradtx.linear_schedule(0, 1, 0, 2), [0, 0, 1]),
        (gradtx.warmup_constant_schedule(0, 1, 0), [1, 1, 1]),
        (gradtx.cosine_decay_schedule(1, 0, 0.25), [0.25] * 3),
        (gradtx.exponential_decay(1, 0, 0.5, end_value=0.25), [0.25] * 3),
        (gradtx.warmup_cosine_decay_schedule(0, 1, 0, 2), [1, 0.5, 0]),
        (gradtx.warmup_cosine_decay_schedule(0, 1, 2, 2, 0.25), [0, 0.5, 0.25]),
        (gradtx.warmup_cosine_decay_schedule(0, 0, 0, 2, 1), [0, 0.5, 1]),
        (gradtx.warmup_stable_decay_schedule(0, 1, 0, 0, 2), [1, 0.5, 0]),
        (gradtx.warmup_stable_decay_schedule(0, 1, 0, 2, 0), [1, 1, 0]),
    ],
)
def test_phases_of_no_steps(schedule, expected):
    np.testing.assert_allclose(schedule(jnp.arange(3)), expected, rtol=1e-6)


def test_lengths_past_int32():
    step, long = jnp.int32(2**30), 2**32
    for schedule, expected in [
        (gradtx.linear_schedule(0, 1, long), 0.25),
        (gradtx.exponential_decay(1, long, 1 / 16), 0.5),
        (gradtx.warmup_cosine_decay_schedule(0, 1, long, 2 * long), 0.25),
        (gradtx.join_schedules([lambda _: 1, lambda _: 2], [long]), 1),
    ]:
        np.testing.assert_allclose(jax.jit(schedule)(step), expected, rtol=1e-6)
    np.testing.assert_allclose(gradtx.linear_schedule(0, 1, 10**12)(1), 1e-12, rtol=1e-6)
    assert gradtx.linear_schedule(0, 1, 4 * long)(2 * long) == 0.5


def test_stairs_fall_on_the_exact_step():
    steps = 41 * jnp.arange(100)
    values = jax.jit(gradtx.exponential_decay(1, 41, 0.9, staircase=True).__call__)(steps)
    np.testing.assert_allclose(values, 0.9 ** np.arange(100), rtol=1e-5)


def test_settings_may_be_traced():
    def value(peak, warmup):
        return gradtx.warmup_cosine_decay_schedule(0, peak, warmup, 20)(
            jnp.array([5, 10, 25])
        ).sum()

    peaks, warmups = jnp.array([0.0, 1.0, 2.0]), jnp.array([0.0, 10.0, 10.0])
    np.testing.assert_allclose(jax.vmap(value)(peaks, warmups), [0, 1.5, 3])
    assert np.isfinite(jax.vmap(jax.grad(value, (0, 1)))(peaks, warmups)).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gradtx.warmup_cosine_decay_schedule(0, 1, 100, 30), r"\(100\) .* \(30\)"),
        (lambda: gradtx.linear_schedule(0, 1, -5), "^linear_schedule: transition_steps .* -5"),
        (lambda: gradtx.cosine_decay_schedule("1e-3", 5), "init_value .* float"),
        (lambda: gradtx.exponential_decay(1, 0, 0.5), "end_value"),
        (lambda: gradtx.exponential_decay(1, 5, 0), "decay_rate"),
        (lambda: gradtx.join_schedules([abs, abs], []), "one boundary between"),
        (lambda: gradtx.join_schedules([abs, abs, abs], [5, 3]), "must rise"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()
