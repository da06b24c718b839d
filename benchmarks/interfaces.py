"""The ways in which users call a step. Each instance is a run, and each call advances it."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx, traverse_util
from flax.training import train_state

from benchmarks.contenders import LIBRARIES, MICRO_STEPS
from benchmarks.trees import fill, nbytes


def copied(tree):
    """Some states alias the params, and one buffer cannot be donated twice."""
    return jax.device_put(tree, may_alias=False)


class Jit:
    """`update` and the library's `apply_updates`, jitted, with params and state donated."""

    steps_per_call = 1

    def __init__(self, library, tx, params, grads):
        self.library, self.tx, self.grads = library, tx, grads
        self.carry, self.step = self.start(params), self.wrap(self.advance)

    def start(self, params):
        return params, copied(self.tx.init(params))

    def wrap(self, advance):
        return jax.jit(advance, donate_argnums=0)

    def advance(self, carry, grads):
        params, state = carry
        updates, state = self.tx.update(grads, state, params)
        return self.library.apply_updates(params, updates), state

    def __call__(self):
        self.carry = self.step(self.carry, self.grads)
        return self.carry

    def scratch(self):
        """The bytes of temporary buffers in the compiled step."""
        compiled = self.step.lower(self.carry, self.grads).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    def peak(self):
        """The bytes of params, gradients, state and scratch."""
        return nbytes((self.carry, self.grads)) + self.scratch()


class NoJit(Jit):
    def wrap(self, advance):
        return advance


class Scan(Jit):
    steps_per_call = MICRO_STEPS

    def wrap(self, advance):
        def many(carry, grads):
            # The barrier keeps XLA from lifting the work on a fixed gradient out of the loop.
            def body(carry, _):
                return advance(*jax.lax.optimization_barrier((carry, grads))), None

            return jax.lax.scan(body, carry, length=self.steps_per_call)[0]

        return super().wrap(many)


class Haiku(Jit):
    """Haiku keeps params by module and name, and its users call `optax.apply_updates`."""

    def __init__(self, library, tx, params, grads):
        def by_module(tree):
            names, modules = {"kernel": "w", "bias": "b", "embedding": "embeddings"}, {}
            for (*module, name), x in traverse_util.flatten_dict(tree).items():
                modules.setdefault("/".join(module), {})[names.get(name, name)] = x
            return modules

        super().__init__(optax, tx, by_module(params), by_module(grads))


class TrainState(Jit):
    def start(self, params):
        state = train_state.TrainState.create(apply_fn=None, params=params, tx=self.tx)
        return state.replace(step=jnp.int32(0), opt_state=copied(state.opt_state))

    def advance(self, state, grads):
        return state.apply_gradients(grads=grads)


def _module(tree):
    if isinstance(tree, dict):
        return nnx.Dict({name: _module(x) for name, x in tree.items()})
    return nnx.Param(tree)


class NNX(Jit):
    def __init__(self, library, tx, params, grads):
        super().__init__(library, tx, _module(params), nnx.state(_module(grads)))

    def start(self, model):
        optimizer = nnx.Optimizer(model, self.tx, wrt=nnx.Param)
        nnx.update(optimizer, copied(nnx.state(optimizer)))
        return model, optimizer

    def wrap(self, advance):
        return nnx.jit(advance, donate_argnums=0)

    def advance(self, carry, grads):
        model, optimizer = carry
        optimizer.update(model, grads)

    def __call__(self):
        self.step(self.carry, self.grads)
        return self.carry[1].step[...]


INTERFACES = {
    "jit": Jit,
    "no jit": NoJit,
    "scan": Scan,
    "NNX": NNX,
    "TrainState": TrainState,
    "Haiku": Haiku,
}


def run_of(library, tx, shapes, dtype="float32", interface=Jit, sharding=None):
    trees = jax.device_put((fill(shapes, 0, dtype), fill(shapes, 1, dtype)), sharding)
    return interface(library, tx, *trees)


def pair(make, shapes, **options):
    """Optax's run and gradtx's."""
    return [run_of(library, make(library), shapes, **options) for library in LIBRARIES]
