import jax
import jax.numpy as jnp
import numpy as np
import optax

SHAPES = {"hidden": {"kernel": (6, 4), "bias": (4,)}, "gain": ()}
SQUARE = {"hidden": {"kernel": (4, 4), "bias": (4,)}}
"""For comparing runs that round differently. Other shapes leave SOAP's first basis arbitrary."""


def random_tree(seed=0, dtype=float, steps=None, shapes=SHAPES):
    """Normal values in the given shapes; with `steps`, that many trees along a first axis."""
    rng = np.random.default_rng(seed)

    def draw(shape):
        shape = shape if steps is None else (steps, *shape)
        real = rng.standard_normal(shape)
        imaginary = jnp.issubdtype(dtype, jnp.complexfloating)
        return jnp.asarray(real + 1j * rng.standard_normal(shape) if imaginary else real, dtype)

    return jax.tree.map(draw, shapes, is_leaf=lambda x: isinstance(x, tuple))


def repeat(tree, steps):
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (steps, *jnp.shape(x))), tree)


def at(series, index):
    return jax.tree.map(lambda x: x[index], series)


def step(tx, params, state, grads):
    """One step as Flax takes it."""
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state, updates


def run(tx, params, series, state=None):
    """The last params, the last state and all updates, from a compiled loop over gradients."""

    def body(carry, grads):
        params, state, updates = step(tx, *carry, grads)
        return (params, state), updates

    carry = params, tx.init(params) if state is None else state
    (params, state), updates = jax.lax.scan(body, carry, series)
    return params, state, updates


def first_update(tx, params, grads):
    return tx.update(grads, tx.init(params), params)[0]


def state_size(state):
    """The number of values in the state, not counting its scalars."""
    return sum(x.size for x in jax.tree.leaves(state) if x.ndim)


def compile_step(tx, params):
    """The step with params and state donated, from shapes alone."""
    state = jax.eval_shape(tx.init, params)
    jitted = jax.jit(lambda *args: step(tx, *args)[:2], donate_argnums=(0, 1))
    return jitted.lower(params, state, params).compile()


def nbytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))
