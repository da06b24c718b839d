"""One small classifier in each framework, trained the way that framework's users train."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState

KEY = jax.random.key(0)
X = jax.random.normal(KEY, (64, 4))
Y = (X[:, 0] * X[:, 1] > 0).astype(jnp.int32)


def import_nnx():
    """Each release of NNX imports only under the releases of JAX that it knows."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def inputs(dtype):
    return X.astype(dtype)


def loss_of(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), Y).mean()


def repeat_step(step, carry, steps):
    losses = []
    for _ in range(steps):
        carry, loss = step(carry)
        losses.append(float(loss))
    return carry, losses


def train_nnx(tx, steps, dtype=jnp.float32, width=32):
    nnx = import_nnx()

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.hidden = nnx.Linear(4, width, param_dtype=dtype, rngs=rngs)
            self.head = nnx.Linear(width, 2, param_dtype=dtype, rngs=rngs)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(
            lambda m: loss_of(m.head(nnx.relu(m.hidden(inputs(dtype)))))
        )(model)
        optimizer.update(model, grads)
        return loss

    model = Net(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    losses = [float(step(model, optimizer)) for _ in range(steps)]
    return nnx.state(model), optimizer.opt_state, losses


def train_linen(tx, steps, dtype=jnp.float32, width=32):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
            x = nn.Dense(width, kernel_init=boxed, param_dtype=dtype, name="hidden")(x)
            return nn.Dense(2, param_dtype=dtype, name="head")(nn.relu(x))

    @jax.jit
    def step(state):
        loss, grads = jax.value_and_grad(
            lambda p: loss_of(state.apply_fn({"params": p}, inputs(dtype)))
        )(state.params)
        return state.apply_gradients(grads=grads), loss

    state = TrainState.create(
        apply_fn=Net().apply, params=Net().init(KEY, inputs(dtype))["params"], tx=tx
    )
    state, losses = repeat_step(step, state, steps)
    return state.params, state.opt_state, losses


def train_haiku(tx, steps, dtype=jnp.float32, width=32):
    def forward(x):
        return hk.Linear(2, name="head")(jax.nn.relu(hk.Linear(width, name="hidden")(x)))

    @jax.jit
    def step(carry):
        params, state = carry
        loss, grads = jax.value_and_grad(lambda p: loss_of(net.apply(p, None, inputs(dtype))))(
            params
        )
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), loss

    net = hk.transform(forward)
    params = net.init(KEY, inputs(dtype))
    carry, losses = repeat_step(step, (params, tx.init(params)), steps)
    return *carry, losses


class EquinoxNet(eqx.Module):
    hidden: eqx.nn.Linear
    head: eqx.nn.Linear
    activation: object = jax.nn.relu

    def __call__(self, x):
        return self.head(self.activation(self.hidden(x)))


def equinox_net(dtype=jnp.float32, width=32):
    first, second = jax.random.split(KEY)
    return EquinoxNet(
        eqx.nn.Linear(4, width, dtype=dtype, key=first),
        eqx.nn.Linear(width, 2, dtype=dtype, key=second),
    )


def train_equinox(tx, steps, dtype=jnp.float32, width=32):
    @eqx.filter_jit
    def step(tx, carry):
        model, state = carry
        loss, grads = eqx.filter_value_and_grad(lambda m: loss_of(jax.vmap(m)(inputs(dtype))))(
            model
        )
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
        return (eqx.apply_updates(model, updates), state), loss

    model = equinox_net(dtype, width)
    carry = model, tx.init(eqx.filter(model, eqx.is_array))
    (model, state), losses = repeat_step(lambda carry: step(tx, carry), carry, steps)
    return eqx.filter(model, eqx.is_array), state, losses


each_framework = pytest.mark.parametrize(
    "train", [train_nnx, train_linen, train_haiku, train_equinox]
)
