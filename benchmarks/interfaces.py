"""Optax's time over ours for clip + AdamW, through each way in which a step gets called."""

import jax
import optax
from flax import nnx
from flax.training.train_state import TrainState

from benchmarks.steps import LIBRARIES, clip_adamw, pair
from benchmarks.timing import in_turns, main, ratio, table
from benchmarks.trees import SHAPES, fill


def looping(step, carry, grads):
    def call():
        nonlocal carry
        carry = step(carry, grads)
        return carry

    return call


def haiku(tx, params, grads, steps=1):
    """Haiku's params are a plain dict, to which its users apply `optax.apply_updates`."""

    def one(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    def many(carry, grads):
        # The barrier keeps XLA from lifting the work on a fixed gradient out of the loop.
        def body(carry, _):
            return one(*jax.lax.optimization_barrier((carry, grads))), None

        return jax.lax.scan(body, carry, length=steps)[0]

    return looping(
        jax.jit(one if steps == 1 else many, donate_argnums=0), (params, tx.init(params)), grads
    )


def scan(tx, params, grads):
    return haiku(tx, params, grads, steps=4)


def train_state(tx, params, grads):
    step = jax.jit(lambda state, grads: state.apply_gradients(grads=grads), donate_argnums=0)
    return looping(step, TrainState.create(apply_fn=None, params=params, tx=tx), grads)


def nnx_optimizer(tx, params, grads):
    def module(tree):
        return (
            nnx.Dict({k: module(v) for k, v in tree.items()})
            if isinstance(tree, dict)
            else nnx.Param(tree)
        )

    @nnx.jit(donate_argnums=(0, 1))
    def step(optimizer, model, grads):
        optimizer.update(model, grads)

    model, grads = module(params), nnx.state(module(grads))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    def call():
        step(optimizer, model, grads)
        return optimizer.step[...]

    return call


INTERFACES = {"Haiku": haiku, "scan": scan, "TrainState": train_state, "NNX": nnx_optimizer}


def interfaces():
    def row(tree):
        yield tree
        for wrap in INTERFACES.values():
            calls = [
                wrap(clip_adamw(library), fill(SHAPES[tree]), fill(SHAPES[tree], 1))
                for library in LIBRARIES
            ]
            yield f"{ratio(in_turns(calls, rounds=7)):.2f}×"
        yield f"{ratio(in_turns(pair(clip_adamw, tree, dtype='bfloat16'), rounds=7)):.2f}×"

    table(__doc__, ["tree", *INTERFACES, "jit, bfloat16"], map(row, ["mlp", "resnet", "wide"]))


if __name__ == "__main__":
    main(__doc__, interfaces)
