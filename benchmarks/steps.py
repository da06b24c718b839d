"""The time of one optimizer step beside Optax's. Name sections to run only those."""

import numpy as np
import optax

import gradtx
from benchmarks.timing import Step, Stream, in_turns, main, ms, ratio, table
from benchmarks.trees import SHAPES, nbytes

LIBRARIES = (optax, gradtx)


def clip_adamw(library):
    return library.chain(library.clip_by_global_norm(1.0), library.adamw(1e-3))


# Each comes with the least number of parameter-sized arrays that a step must read or write.
PLAIN = {
    "sgd": (lambda library: library.sgd(1e-3), 3),
    "momentum": (lambda library: library.sgd(1e-3, momentum=0.9), 5),
    "rmsprop": (lambda library: library.rmsprop(1e-3, decay=0.999, eps_in_sqrt=False), 5),
    "adam": (lambda library: library.adam(1e-3), 7),
    "adamw": (lambda library: library.adamw(1e-3), 7),
    "clip + adamw": (clip_adamw, 8),
}


def ours_or(theirs, ours):
    return lambda library: ours() if library is gradtx else theirs()


def named(name, *args):
    """The optimizer of this name, which Optax may keep in contrib."""
    return lambda library: (getattr(library, name, None) or getattr(optax.contrib, name))(*args)


def accumulating(inner):
    return ours_or(
        lambda: optax.MultiSteps(inner(optax), 8), lambda: gradtx.accumulate(inner(gradtx), 8)
    )


def guarded(inner, guard=gradtx.skip_nonfinite):
    return ours_or(lambda: optax.apply_if_finite(inner(optax), 9), lambda: guard(inner(gradtx)))


def optax_average():
    """`optax.ema` over the new weights, which is how Optax's users average them."""
    ema = optax.ema(0.999)

    def update(updates, state, params):
        return updates, ema.update(optax.apply_updates(params, updates), state)[1]

    return optax.GradientTransformation(ema.init, update)


ADAMW = named("adamw", 1e-3)
OTHERS = "nadam amsgrad adamax radam adabelief ademamix adagrad adadelta lion sign_sgd lars prodigy"
CATALOGUE = {
    "lamb": named("lamb", 1e-3),
    "adafactor": named("adafactor", 1e-3),
    "accumulate(adamw, 8)": accumulating(ADAMW),
    "accumulate(clip + adamw, 8)": accumulating(clip_adamw),
    "skip_nonfinite(adamw)": guarded(ADAMW),
    "skip_nonfinite(clip + adamw)": guarded(clip_adamw),
    "skip_spikes(adamw)": guarded(ADAMW, gradtx.skip_spikes),
    "average_params(adamw)": ours_or(
        lambda: optax.chain(ADAMW(optax), optax_average()),
        lambda: gradtx.average_params(ADAMW(gradtx)),
    ),
    **{name: named(name, 1e-3) for name in [*OTHERS.split(), "schedule_free_adamw"]},
}


def pair(make, tree, **options):
    return [Step(library, make(library), SHAPES[tree], **options) for library in LIBRARIES]


def plain():
    def rows():
        stream = Stream()
        for tree in ("wide", "resnet", "deep", "mlp"):
            for name, (make, passes) in PLAIN.items():
                theirs, ours = pair(make, tree)
                times = in_turns([theirs, ours, stream])
                share = passes * nbytes(ours.params) / stream.bytes * ratio(times, 2, 1)
                yield (
                    *(tree, name, ms(times[:, 0]), ms(times[:, 1]), f"{ratio(times):.2f}×"),
                    f"{share:.0%} of {stream.bytes / np.median(times[:, 2]) / 1e9:.0f} GB/s",
                    scratch([theirs, ours]),
                )

    header = ["tree", "optimizer", "Optax ms", "gradtx ms", "ratio", "bandwidth", "scratch"]
    table("Jitted step", header, rows())


def scratch(steps):
    return " / ".join(f"{step.scratch() / nbytes(step.params):.1%}" for step in steps)


def catalogue():
    def rows():
        for name, make in CATALOGUE.items():
            steps = pair(make, "wide")
            times = in_turns(steps, rounds=7, multiple=8 if "accumulate" in name else 1)
            yield name, ms(times[:, 0]), ms(times[:, 1]), f"{ratio(times):.2f}×", scratch(steps)

    table(
        "Jitted step, wide tree", ["optimizer", "Optax ms", "gradtx ms", "ratio", "scratch"], rows()
    )


def first_call():
    def rows():
        for name in ("adamw", "clip + adamw"):
            steps = pair(PLAIN[name][0], "deep")
            times = np.cumsum([[step.first_call() for step in steps] for _ in range(5)], axis=2)
            for k, phase in enumerate(["trace", "trace + lower", "trace + lower + compile"]):
                spent = times[:, :, k]
                yield (
                    name,
                    phase,
                    *(f"{x:.2f}" for x in np.median(spent, 0)),
                    f"{ratio(spent):.2f}×",
                )

    table("First call, deep tree", ["optimizer", "phase", "Optax s", "gradtx s", "ratio"], rows())


def no_jit():
    def rows():
        for tree in ("deep", "mlp"):
            for name in ("sgd", "adamw", "clip + adamw"):
                times = in_turns(pair(PLAIN[name][0], tree, jit=False))
                yield tree, name, ms(times[:, 0]), ms(times[:, 1]), f"{ratio(times):.2f}×"

    table("Without jit", ["tree", "optimizer", "Optax ms", "gradtx ms", "ratio"], rows())


if __name__ == "__main__":
    main(__doc__, plain, catalogue, first_call, no_jit)
