"""Bad input gets an error that names the function, the culprit and the remedy."""

import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
from gradtx import adam, adamw, add_decayed_weights, chain, declare, scale, sgd
from tests.helpers import first_update
from tests.registry import each_optimizer

PARAMS = {"encoder": {"bias": jnp.ones(2), "kernel": jnp.ones((3, 2))}}


def with_bias(bias):
    return {"encoder": PARAMS["encoder"] | {"bias": bias}}


@each_optimizer
@pytest.mark.parametrize(
    "rate", [-0.1, float("nan"), float("inf"), None, "1e-3", [0.1], jnp.ones(2)]
)
def test_bad_learning_rate(entry, rate):
    if rate is None and entry.make is gradtx.adafactor:
        assert entry.make(None) == entry.make(1)
        return
    with pytest.raises(ValueError, match=f"^{entry.make.__name__}: learning_rate must be"):
        entry.make(rate)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: adam("1e-3"), r"'1e-3'. Convert it with float\('1e-3'\)"),
        (lambda: adam(0.1, b1=1), "^adam: b1 must be at least 0 and below 1, but is 1"),
        (lambda: adamw(0.1, b1=9), "^adamw: b1 .* is 9"),
        (lambda: adam(0.1, eps=-1e-8), "^adam: eps .* is -1e-08"),
        (lambda: adam(0.1, 0.9, 0.999, 1e-8, False), "^adam: eps_root .* is False"),
        (lambda: adam(0.1, nesterov="false"), "^adam: nesterov must be True or False"),
        (lambda: sgd(0.1, momentum=1.5), "^sgd: momentum .* is 1.5"),
        (lambda: gradtx.clip_by_global_norm(-1), "^clip_by_global_norm: max_norm .* is -1"),
        (lambda: gradtx.lion(0.1, b2=0), "^lion: b2 must be above 0"),
        (lambda: gradtx.prodigy(betas=(0.9, 1)), "^prodigy: betas must be"),
        (lambda: gradtx.accumulate(sgd(1), 0), "^accumulate: steps .* at least 1, but is 0"),
        (lambda: gradtx.accumulate(sgd(1), 2.5), "^accumulate: steps must be a fixed whole"),
        (lambda: gradtx.skip_nonfinite(adam), "^skip_nonfinite: got the function adam"),
        (lambda: chain(adam(0.1), gradtx.cautious()), "cautious comes after the learning rate"),
        (lambda: chain(gradtx.accumulate(adam(0.1), 2), sgd(1)), "two learning-rate stages"),
        (lambda: chain(gradtx.adafactor(), sgd(1)), "two learning-rate stages"),
        (lambda: adam(gradtx.linear_schedule(0.1, -0.1, 5)), "^adam: each value of the schedule"),
        (lambda: gradtx.metrics(PARAMS), "^metrics: found no gradtx state"),
        (lambda: gradtx.eval_params(sgd(1).init(PARAMS), PARAMS), "^eval_params: .*average_params"),
        (lambda: chain(adam(0.1), declare(optax.sgd(0.1), "step")), "two learning"),
        (lambda: chain(sgd(0.1), declare(optax.add_decayed_weights(0.1), "before_step")), "grow"),
        (lambda: declare(optax.sgd(1), "optimizer"), "^declare: kind must be one of"),
        (lambda: declare(adam(1), "gradient"), "declared already"),
        (lambda: declare(chain(optax.clip(1), optax.sgd(1)), "step"), "Declare each"),
        (lambda: gradtx.clip(-1), "^clip: max_delta"),
        (lambda: chain(gradtx.scale_by_rms, sgd(1)), r"^chain: .*Call it: scale_by_rms\(...\)"),
        (lambda: chain([sgd(1)]), r"Unpack it with \*"),
        (lambda: chain(adam(0.1), sgd(0.1)), "^chain: two learning-rate stages"),
        (lambda: chain(adam(0.1), scale(-1)), "^chain: two learning-rate stages"),
        (lambda: chain(scale(-0.1), scale(-0.1)), "^chain: two learning-rate stages"),
        (lambda: chain(adam(0.1), add_decayed_weights(0.1)), "grow. Move it before"),
        (lambda: chain(scale(-0.1), add_decayed_weights(0.1, "*/kernel")), "grow"),
        (lambda: chain(declare(optax.adam(0.1), "step"), add_decayed_weights(0.1)), "grow"),
        (lambda: chain(gradtx.ewa(), scale(-1), add_decayed_weights(0.1)).init(PARAMS), "grow"),
        (
            lambda: adamw(0.1, mask="*/weight").init(PARAMS),
            r"^adamw: the glob '\*/weight' .*'encoder/bias'",
        ),
        (lambda: adamw(0.1, mask=with_bias("yes")), "^adamw: the mask for 'encoder/bias' is 'yes'"),
        (lambda: adamw(0.1, mask={"decoder": True}).init(PARAMS), "name 'decoder'"),
        (
            lambda: adamw(0.1, mask={"encoder": {"bias": True}}).init(PARAMS),
            "no value for 'encoder/kernel'",
        ),
        (
            lambda: first_update(sgd(lambda _: None), PARAMS, PARAMS),
            "^sgd: the schedule .* not None",
        ),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_negating_the_gradient_first_is_allowed():
    assert first_update(chain(scale(-1), add_decayed_weights(0.5), sgd(1)), 1.0, 2.0) == 1.5


def test_optax_dtype_arguments_point_to_storage():
    with pytest.raises(TypeError, match=r"^adam: there is no mu_dtype. Pass storage="):
        adam(0.1, mu_dtype=jnp.bfloat16)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("grads", "message"),
    [
        (with_bias(jnp.ones((8, 2))), r"'encoder/bias' has shape \(8, 2\), .* \(2,\). Average"),
        (with_bias(1.0), r"'encoder/bias' has shape \(\), but"),
        (with_bias(jnp.full(2, 1j)), "'encoder/bias' is complex64"),
        (with_bias({"x": jnp.ones(2)}), "'encoder/bias' is .* not an array"),
        ({"encoder": {"bias": jnp.ones(2)}}, "gradient tree .* nothing for 'encoder/kernel'"),
        (PARAMS | {"extra": jnp.ones(1)}, "gradient tree .* have no 'extra'"),
        (None, "gradient tree does not match"),
    ],
)
def test_bad_gradients(wrap, grads, message):
    tx = adamw(0.1)
    with pytest.raises(ValueError, match=f"^adamw: .*{message}"):
        wrap(tx.update)(grads, tx.init(PARAMS), PARAMS)


def test_float_gradient_for_an_integer_parameter():
    with pytest.raises(ValueError, match=r"'encoder/bias' is float32, but the parameter is int32"):
        first_update(sgd(0.1), with_bias(jnp.array([5, 7])), PARAMS)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (adam(0.1).init(with_bias(jnp.ones(1))), r"state for 'encoder/bias' holds float\[1\]"),
        (adam(0.1).init({"decoder": jnp.ones(1)}), "state does not match .* 'encoder/bias'"),
        (gradtx.rmsprop(0.1).init(PARAMS), "belongs to another optimizer"),
        (adamw(0.1).init(PARAMS), "belongs to another optimizer"),
        (adam(0.1, bias_correction=False).init(PARAMS), "other settings"),
        (optax.adam(0.1).init(PARAMS), "must be the ChainState"),
        (PARAMS, r"Call update\(grads, state, params\)"),
    ],
)
def test_wrong_state(state, message):
    with pytest.raises(ValueError, match=f"^adam: .*{message}"):
        adam(0.1).update(PARAMS, state, PARAMS)


def test_missing_params():
    with pytest.raises(ValueError, match=r"^adamw: add_decayed_weights needs the params"):
        adamw(0.1).update(PARAMS, adamw(0.1).init(PARAMS))
    narrow = jnp.ones(2, jnp.bfloat16)
    with pytest.raises(ValueError, match=r"^sgd: the params are None, but small steps"):
        sgd(0.1).update(narrow, sgd(0.1).init(narrow))


def test_params_narrowed_after_init():
    narrow = with_bias(jnp.ones(2, jnp.bfloat16))
    with pytest.raises(ValueError, match=r"'encoder/bias' is bfloat16, .* no exact value"):
        sgd(0.1).update(PARAMS, sgd(0.1).init(PARAMS), narrow)


def test_apply_updates_does_not_broadcast():
    with pytest.raises(ValueError, match=r"^apply_updates: the update for 'encoder/bias'"):
        gradtx.apply_updates(PARAMS, with_bias(jnp.ones((8, 2))))


def test_scaling_a_step_by_zero_is_allowed():
    assert first_update(chain(sgd(1), scale(0)), 1.0, 2.0) == 0


def test_decay_after_an_optax_stage_that_is_no_learning_rate_is_allowed():
    assert chain(optax.centralize(), add_decayed_weights(0.1)).init(PARAMS).count == 0
