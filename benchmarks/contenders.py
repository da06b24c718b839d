"""Every optimizer and wrapper, as a function from a library to its version of that."""

import functools

import jax
import optax

import gradtx

LIBRARIES = (optax, gradtx)
RATE = 1e-3
MICRO_STEPS = 4


def named(name, **settings):
    """The optimizer of this name, which Optax may keep in contrib."""
    return lambda lib: (getattr(lib, name, None) or getattr(optax.contrib, name))(RATE, **settings)


def either(theirs, ours):
    return lambda lib: (ours if lib is gradtx else theirs)(lib)


adamw = named("adamw")


def clip_adamw(lib):
    return lib.chain(lib.clip_by_global_norm(1.0), adamw(lib))


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def vectors(params):
    return jax.tree.map(lambda x: x.ndim < 2, params)


def partitioned(lib):
    def labels(params):
        return jax.tree.map(lambda x: "adamw" if x.ndim > 1 else "sgd", params)

    return lib.partition({"adamw": adamw(lib), "sgd": lib.sgd(RATE, 0.9)}, labels)


def optax_freeze(lib):
    def labels(params):
        return jax.tree.map(lambda frozen: "frozen" if frozen else "trained", vectors(params))

    return lib.partition({"frozen": lib.set_to_zero(), "trained": adamw(lib)}, labels)


def optax_average(lib):
    """`optax.ema` over the new weights, which is how Optax's users average them."""
    ema = lib.ema(0.999)

    def update(updates, state, params):
        return updates, ema.update(lib.apply_updates(params, updates), state)[1]

    return lib.chain(adamw(lib), lib.GradientTransformation(ema.init, update))


def optax_muon(rate, **settings):
    """Optax's Muon, routed by hand to the leaves that gradtx's takes: the hidden kernels."""

    def axes(path, x):
        name = jax.tree_util.keystr(path).lower()
        hidden = x.ndim > 1 and "embed" not in name and "head" not in name
        numbers = optax.contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), x.ndim - 1)
        return numbers if hidden else None

    routing = functools.partial(jax.tree.map_with_path, axes)
    return optax.contrib.muon(rate, muon_weight_dimension_numbers=routing, **settings)


def optax_guard(lib):
    return lib.apply_if_finite(adamw(lib), 9)


def cautious(lib):
    moments = lib.scale_by_momentum(0.9, True), lib.scale_by_rms(0.999, bias_correction=True)
    return lib.chain(*moments, lib.cautious(), lib.scale_by_learning_rate(RATE))


def optax_cautious(lib):
    """Optax has no cautious mask, so this is the one that its users would write."""
    adam = lib.scale_by_adam()

    def masked(direction, gradient):
        agrees = (direction * gradient > 0).astype(direction.dtype)
        return direction * agrees / jax.numpy.maximum(agrees.mean(), 1e-3)

    def update(grads, state, params):
        directions, state = adam.update(grads, state)
        return jax.tree.map(masked, directions, grads), state

    return lib.chain(lib.GradientTransformation(adam.init, update), lib.scale(-RATE))


def scheduled(lib):
    rate = lib.warmup_cosine_decay_schedule(0.0, RATE, 100, 100_000)
    return lib.chain(lib.clip_by_global_norm(1.0), lib.adamw(rate, mask=matrices))


SAME_NAME = """sgd adam adamw nadam amsgrad adamax radam adabelief ademamix adagrad adadelta
    adafactor lion lamb lars sign_sgd prodigy schedule_free_adamw"""

CONTENDERS = {
    **{name: named(name) for name in SAME_NAME.split()},
    "sgd_momentum": either(
        lambda lib: lib.chain(lib.ema(0.9, debias=False), lib.sgd(RATE)), named("sgd_momentum")
    ),
    "rmsprop": named("rmsprop", decay=0.999, eps_in_sqrt=False),
    "muon": either(lambda lib: optax_muon(RATE), named("muon")),
    "clip + adamw": clip_adamw,
    "clip + adamw, schedule, mask": scheduled,
    "cautious": either(optax_cautious, cautious),
    "masked": lambda lib: lib.chain(
        lib.masked(lib.add_decayed_weights(1e-4), matrices), lib.sgd(RATE, 0.9)
    ),
    "freeze": either(optax_freeze, lambda lib: lib.freeze(adamw(lib), vectors)),
    "partition": partitioned,
    "accumulate": either(
        lambda lib: lib.MultiSteps(adamw(lib), MICRO_STEPS).gradient_transformation(),
        lambda lib: lib.accumulate(adamw(lib), MICRO_STEPS),
    ),
    "skip_nonfinite": either(optax_guard, lambda lib: lib.skip_nonfinite(adamw(lib))),
    "skip_spikes": either(optax_guard, lambda lib: lib.skip_spikes(adamw(lib))),
    "average_params": either(optax_average, lambda lib: lib.average_params(adamw(lib))),
    "inject_hyperparams": lambda lib: lib.inject_hyperparams(lib.adamw)(RATE),
}


def period_of(name):
    """The number of steps after which the work repeats."""
    return MICRO_STEPS if name == "accumulate" else 1
