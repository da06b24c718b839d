"""Muon, SOAP and Shampoo against the SVD and plain float64 references."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx._matrix.polar import polar_express
from tests.helpers import first_update, random_tree, repeat, run, state_size

each_matrix_optimizer = pytest.mark.parametrize("make", [gradtx.muon, gradtx.soap, gradtx.shampoo])


def with_spectrum(shape, values, seed=0):
    """A matrix with these singular values, and its singular vectors."""
    u, _, vt = np.linalg.svd(
        np.random.default_rng(seed).standard_normal(shape), full_matrices=False
    )
    return (u * values) @ vt, u, vt


def orthogonalized(x, *args, scaling="none"):
    return np.asarray(first_update(gradtx.orthogonalize(*args, scaling=scaling), x, x))


def test_polar_express_gives_the_published_coefficients():
    first_rows = [
        (8.205160, -22.901935, 16.460725),
        (4.066395, -2.861154, 0.518400),
        (3.909595, -2.823352, 0.525037),
        (3.285564, -2.415302, 0.485294),
    ]
    np.testing.assert_allclose(polar_express(8)[:4], first_rows, atol=2e-6)


@pytest.mark.parametrize("shape", [(48, 48), (48, 200), (200, 48)])
@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ((), 0.34),
        (("polar_express",), 0.16),
        (("polar_express", 9), 1e-3),
        (("polar_express_9", 6), 1e-3),
    ],
)
def test_singular_values_go_to_one_and_the_vectors_stay(shape, settings, error):
    x, u, vt = with_spectrum(shape, np.logspace(0, -2.7, 48))
    inner = u.T @ orthogonalized(jnp.float32(x), *settings) @ vt.T
    np.testing.assert_allclose(np.diag(inner), 1, atol=error)
    np.testing.assert_allclose(inner - np.diag(np.diag(inner)), 0, atol=0.02)


@pytest.mark.parametrize("settings", [(), ("polar_express",), ("original",), ("polar_express", 12)])
@pytest.mark.parametrize(
    "values",
    [np.logspace(0, -12, 64), np.eye(64)[0], np.ones(64)],
    ids=["steep", "rank one", "flat"],
)
def test_the_gram_form_is_stable(settings, values):
    result = orthogonalized(jnp.float32(with_spectrum((64, 256), values)[0]), *settings)
    assert 0.6 < np.linalg.norm(result, 2) < 1.36


def test_original_muon_equals_the_plain_iteration_and_optax(x64):
    series = random_tree(0, steps=5, shapes=(12, 30))
    tx = gradtx.muon(0.1, "original", beta=0.95, scaling="original")
    momentum = 0
    for g, update in zip(np.asarray(series), run(tx, series[0], series)[2], strict=True):
        momentum = 0.95 * momentum + 0.05 * g
        x = 0.95 * momentum + 0.05 * g
        x /= np.linalg.norm(x)
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
        np.testing.assert_allclose(update, -0.1 * (30 / 12) ** 0.5 * x, atol=1e-10)
    ours = gradtx.muon(0.1, (3.4445, -4.775, 2.0315), beta=0.95, nesterov=False, scaling="original")
    theirs = optax.contrib.muon(0.1, nesterov=False)
    np.testing.assert_allclose(
        run(ours, series[0], series)[0], run(theirs, series[0], series)[0], atol=1e-6
    )


@pytest.mark.parametrize(
    ("scaling", "name", "factor"),
    [
        ("adamw", "kernel", 0.8),
        ("original", "kernel", 2),
        ("original", "weight", 1),
        ("spectral", "weight", 0.5),
    ],
)
def test_scalings_follow_the_layout(scaling, name, factor):
    x = random_tree(shapes={name: (4, 16)})
    update = first_update(gradtx.orthogonalize("polar_express", 8, scaling), x, x)[name]
    np.testing.assert_allclose(np.linalg.svd(update, compute_uv=False), factor, rtol=1e-3)


def test_normuon_evens_out_neurons_and_keeps_the_norm():
    x = random_tree(shapes=(8, 40)) * jnp.logspace(-1, 1, 40)
    plain, even = (first_update(gradtx.muon(1, normuon=flag), x, x) for flag in (False, True))
    np.testing.assert_allclose(
        np.linalg.norm(even, axis=0), np.linalg.norm(plain) / 40**0.5, rtol=1e-4
    )


def refreshes(step):
    return step in (0, 1, 2, 4) or step % 5 == 0


def test_soap_equals_the_reference(x64):
    series = np.asarray(random_tree(0, steps=16, shapes=(6, 6)))
    updates = run(
        gradtx.scale_by_soap(0.8, 0.9, nesterov=False, refresh_every=5), series[0], series
    )[2]
    a = b = np.eye(6)
    left = right = m = v = np.zeros((6, 6))
    for t, g in enumerate(series):
        w1, w2 = 1 - 0.8 ** (t + 1), 1 - 0.9 ** (t + 1)
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * (a.T @ g @ b) ** 2
        expected = a @ (a.T @ m @ b / w1 / (np.sqrt(v / w2) + 1e-8)) @ b.T
        np.testing.assert_allclose(updates[t], expected, atol=1e-6)
        left, right = 0.9 * left + 0.1 * g @ g.T, 0.9 * right + 0.1 * g.T @ g
        if refreshes(t):
            a, b = np.linalg.eigh(left)[1], np.linalg.eigh(right)[1]
            v = np.maximum(v * (t > 0), w2 * (a.T @ m @ b / w1) ** 2)


def test_shampoo_equals_the_reference(x64):
    series = np.asarray(random_tree(0, steps=16, shapes=(4, 7)))
    updates = run(gradtx.shampoo(1, 0.8, 0.9, refresh_every=5), series[0], series)[2]
    adam = run(optax.adam(1, 0.8, 0.9), series[0], series)[2]

    def root(x):
        values, vectors = np.linalg.eigh(x)
        return vectors * (values + 1e-6 * values[-1]) ** -0.25 @ vectors.T

    left = right = m = 0
    for t, g in enumerate(series):
        left, right, m = 0.9 * left + g @ g.T, 0.9 * right + g.T @ g, 0.8 * m + g
        if refreshes(t):
            roots = root(left), root(right)
        step = roots[0] @ m @ roots[1]
        np.testing.assert_allclose(
            updates[t], -step * np.linalg.norm(adam[t]) / np.linalg.norm(step), atol=1e-7
        )


@pytest.mark.parametrize(("make", "shape"), [(gradtx.soap, (19, 11)), (gradtx.shampoo, (13, 23))])
def test_decompositions_are_skipped_between_refreshes(make, shape, monkeypatch):
    calls, eigh = [], jnp.linalg.eigh

    def counted(x):
        jax.debug.callback(lambda: calls.append(1))
        return eigh(x)

    monkeypatch.setattr(jnp.linalg, "eigh", counted)
    series = random_tree(steps=16, shapes=shape)  # JAX has no cached trace with these sides.
    jax.block_until_ready(run(make(0.1, refresh_every=5), series[0], series))
    jax.effects_barrier()
    assert len(calls) == 2 * sum(map(refreshes, range(16)))


@pytest.mark.parametrize("make", [gradtx.soap, gradtx.shampoo])
def test_long_axes_are_cut_into_blocks(make):
    def factor_size(shape):
        state = jax.eval_shape(make(0.1).init, jax.ShapeDtypeStruct(shape, jnp.float32))
        return state_size(state) - 2 * shape[0] * shape[1]

    assert factor_size((768, 50_000)) == 2 * (768 * 384 + 50_000 * 500)
    assert factor_size((64, 10_007)) == 2 * (64 * 64 + 10_007)  # A prime has a diagonal factor.
    # Where the blocks of the gradient do not interact, cutting changes nothing.
    series = jax.vmap(jax.scipy.linalg.block_diag)(*random_tree(steps=1, shapes=[(3, 3), (3, 3)]))
    cut, whole = (run(make(0.1, block_size=n), series[0], repeat(series[0], 3))[0] for n in (3, 6))
    np.testing.assert_allclose(cut, whole, atol=5e-3)


@each_matrix_optimizer
@pytest.mark.parametrize("shape", [(16, 40), (1, 7), (7, 1), (1, 1), (2, 2), (0, 3)])
def test_steps_are_finite_bounded_and_downhill_on_hard_gradients(make, shape):
    rank, rng = min(shape), np.random.default_rng(0)
    full, steep = (with_spectrum(shape, np.logspace(0, low, rank))[0] for low in (-1, -12))
    rank_one = np.outer(*(rng.standard_normal(n) for n in shape))
    cases = jnp.float32(
        [full, steep, rank_one, 1e4 * rank_one, 1e-6 * full, 1e-30 * full, 1e30 * full, 0 * full]
    )
    tx = make(1, routing={"*": "matrix"} if rank else None)
    updates = jax.vmap(lambda g: run(tx, jnp.ones(shape), repeat(g, 12))[2])(cases)
    chex.assert_tree_all_finite(updates)
    np.testing.assert_array_equal(updates[-1], 0)
    if rank:
        assert np.sqrt(np.mean(updates**2, (2, 3))).max() < 2
        slopes = np.einsum("ctij,cij->ct", np.float64(updates), np.float64(cases))
        assert (slopes[[0, 1, 2, 3, 4, 6]] < 0).all()


@each_matrix_optimizer
def test_rounding_errors_do_not_become_steps_on_a_rank_one_gradient(make):
    g = jnp.float32(with_spectrum((16, 40), 1e3 * np.eye(16)[0])[0])
    values = np.linalg.svd(run(make(1), g, repeat(g, 12))[2][-1], compute_uv=False)
    assert values[1] < 0.02 * values[0]


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_muon_does_not_depend_on_the_scale_of_the_gradient(size):
    g = random_tree(shapes=(8, 20))
    np.testing.assert_allclose(orthogonalized(g * size), orthogonalized(g), atol=1e-3)


@each_matrix_optimizer
def test_complex_matrices_descend(make):
    g = random_tree(0, jnp.complex64, shapes=(4, 9))
    assert (np.einsum("tij,ij->t", run(make(1), g, repeat(g, 3))[2], g.conj()).real < 0).all()


@each_matrix_optimizer
def test_every_product_asks_for_full_precision(make):
    g = jnp.ones((4, 9))
    text = jax.jit(first_update, static_argnums=0).lower(make(1), g, g).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("[HIGHEST, HIGHEST]" in line for line in products)


@each_matrix_optimizer
def test_other_leaves_take_adamw(x64, make):
    params, series = random_tree(0), random_tree(1, steps=10)
    ours = run(make(0.1, weight_decay=0.2), params, series)[0]
    adamw = optax.adamw(0.1, b2=0.95, weight_decay=0.2, nesterov=make is not gradtx.shampoo)
    np.testing.assert_allclose(
        ours["hidden"]["bias"], run(adamw, params, series)[0]["hidden"]["bias"]
    )


def test_muon_with_its_own_rate_for_other_leaves():
    params = random_tree()
    updates = first_update(gradtx.muon(0, adam_learning_rate=0.5, nesterov=False), params, params)
    np.testing.assert_array_equal(updates["hidden"]["kernel"], 0)
    np.testing.assert_allclose(abs(updates["hidden"]["bias"]), 0.5, rtol=1e-5)
