"""Random nestings of stages and wrappers against `reference.py`. `NESTINGS` sets how many."""

import copy
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import HealthCheck, Phase, event, given, seed, settings
from hypothesis import strategies as st

import gradtx
from tests import reference as ref

STEPS, SHARES = 6, 4
masks = st.frozensets(st.sampled_from("abc"), min_size=1, max_size=2)
decays, factors = st.sampled_from([0.0, 0.5, 0.9]), st.sampled_from([0.5, 2.0])
rates = st.builds(
    ref.Scale, st.just(-0.02), st.sampled_from(["sgd", "scale", "injected", "declared", "optax"])
)


def wrappers(inner, is_optimizer):
    return [
        st.builds(ref.Masked, inner, masks, st.just(is_optimizer)),
        st.builds(ref.Partition, inner, inner, masks),
        st.builds(ref.Guard, inner),
        st.builds(ref.Accumulate, inner, st.integers(1, 3)),
        st.builds(ref.Inject, inner),
    ]


def edits(depth):
    if not depth:
        kinds = {ref.Momentum: decays, ref.Rms: decays, ref.WeightDecay: decays}
        kinds |= {ref.Clip: factors, ref.Scale: factors}
        return st.one_of(*map(st.builds, kinds, kinds.values()), st.builds(ref.OptaxTrace))
    inner = edits(depth - 1)
    return st.one_of(edits(0), st.builds(ref.Chain, inner, inner), *wrappers(inner, False))


def optimizers(depth):
    if not depth:
        return st.builds(ref.Chain, edits(1), rates)
    inner = optimizers(depth - 1)
    after = st.builds(ref.Scale, factors) | st.builds(ref.Momentum, decays)
    return st.one_of(
        st.builds(ref.Chain, edits(2), inner),
        st.builds(ref.Chain, inner, after),
        st.builds(ref.Freeze, inner, masks),
        st.builds(ref.Average, inner),
        *wrappers(inner, True),
    )


@st.composite
def problems(draw):
    """Params, and gradients of which some are missing or NaN."""
    names = ["float32", "float32", "bfloat16", "float16", "float64", "complex64"]
    dtypes = {k: draw(st.sampled_from(names)) for k in sorted(ref.LEAVES)}
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    steps = st.frozensets(st.integers(0, STEPS - 1))
    missing, gaps = draw(masks), draw(steps | st.just(range(STEPS)))
    spoiled = draw(
        st.frozensets(st.tuples(st.integers(0, STEPS - 1), st.sampled_from("abc")), max_size=2)
    )

    def values(leaf, centre):
        x = centre + rng.uniform(-1, 1, 2)
        return (x * (1 + 0.5j) if dtypes[leaf] == "complex64" else x).astype(
            jnp.dtype(dtypes[leaf])
        )

    series = [
        {
            k: None
            if k in missing and t in gaps
            else values(k, np.nan if (t, k) in spoiled else 0.3)
            for k in dtypes
        }
        for t in range(STEPS)
    ]
    return {k: values(k, 4) for k in dtypes}, series


def wide(tree):
    return jax.tree.map(lambda x: np.asarray(x, complex if x.dtype.kind == "c" else float), tree)


def assert_close(found, expected):
    for k, x in expected.items():
        rounding = float(jnp.finfo(found[k].dtype).eps)
        np.testing.assert_allclose(
            wide(found[k]), x, rtol=max(rounding, 2e-6), atol=2e-6, err_msg=k
        )


def follow(model, params, series, is_compiled):
    def advance(one, params, state, grads):
        updates, state = model.build(lambda value: value * one).update(grads, state, params)
        return optax.apply_updates(params, updates), state

    advance, one = (jax.jit(advance), np.float32(1)) if is_compiled else (advance, 1)
    state = model.build(lambda value: value).init(params)
    model.start(trained := ref.LEAVES - model.frozen())
    exact = wide(params)
    for grads in series:
        given = {k: x for k, x in wide(grads).items() if x is not None and k in trained}
        model.run(update := ref.Update(wide(params), given))
        exact = {k: x + update.directions.get(k, 0) for k, x in exact.items()}
        params, state = advance(one, params, state, grads)
        assert_close(params, exact)
        kept = {k: x for k, x in (state.exact or {}).items() if x is not None}
        assert_close(kept, {k: exact[k] for k in kept})
    if averages := [node for node in model.walk() if isinstance(node, ref.Average)]:
        averages.sort(key=lambda node: len(node.walk()))  # Of two on one leaf, the outer counts.
        expected = wide(params)
        for node in averages:
            expected |= node.evaluate(wide(params))
        assert_close(gradtx.eval_params(state, params), expected)


def may_be_refused(model, params, is_compiled):
    nodes = model.walk()
    hidden = [n.spelling for n in nodes if isinstance(n, ref.Scale)]
    is_undeclared = "optax" in hidden or (is_compiled and "scale" in hidden)
    is_narrow = any(x.dtype.itemsize < 4 for x in params.values())
    return is_undeclared and (is_narrow or any(isinstance(n, ref.Masked) for n in nodes))


@pytest.mark.timeout(0)
@pytest.mark.parametrize("share", range(SHARES))
def test_a_nesting_follows_the_reference_concrete_or_traced_with_or_without_jit(share):
    @seed(share)
    @settings(
        max_examples=int(os.environ.get("NESTINGS", "24")) // SHARES,
        derandomize=False,
        phases=[Phase.generate, *[Phase.shrink] * ("NESTINGS" in os.environ)],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.integers(1, 3).flatmap(optimizers), problems())
    def check(model, problem):
        params, series = problem
        for is_compiled in (False, True):
            with (
                jax.enable_x64(any(x.dtype == "f8" for x in params.values())),
                np.errstate(all="ignore"),
            ):
                try:
                    follow(copy.deepcopy(model), jax.device_put(params), series, is_compiled)
                    event("compared")
                except ValueError as error:
                    if "declare(" not in str(error) or not may_be_refused(
                        model, params, is_compiled
                    ):
                        raise
                    event("refused")

    check()
