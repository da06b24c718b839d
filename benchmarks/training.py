"""Whole training steps, with the forward and backward pass, beside Optax's."""

import jax
import numpy as np

from benchmarks import tasks
from benchmarks.contenders import CONTENDERS, LIBRARIES, period_of
from benchmarks.interfaces import Jit, copied
from benchmarks.timing import in_turns, main, ms, ratio, table
from benchmarks.trees import nbytes

MODELS = {
    "MLP, 64 images": (lambda: tasks.images(tasks.MLP()), 64),
    "ConvNet, 64 images": (tasks.images, 64),
    "transformer, 2,048 tokens": (tasks.text, 32),
    "transformer, 128 tokens": (lambda: tasks.text(width=512, layers=4), 2),
}
CHOSEN = ("adamw", "clip + adamw", "lamb", "accumulate", "muon")


class Training(Jit):
    """Takes a batch in place of the gradients."""

    def __init__(self, library, tx, task, batch):
        self.loss = task.loss
        super().__init__(library, tx, copied(task.init(0)), batch)

    def advance(self, carry, batch):
        return super().advance(carry, jax.grad(self.loss)(carry[0], batch))


def rows():
    for model, (make_task, size) in MODELS.items():
        task = make_task()
        batch = jax.device_put([x[:size] for x in task.draw(np.random.default_rng(0))])
        for name in CHOSEN:
            runs = [Training(lib, CONTENDERS[name](lib), task, batch) for lib in LIBRARIES]
            times = in_turns(runs, rounds=21, budget=6.0, multiple=period_of(name))
            yield (
                *(model, f"{nbytes(task.init(0)) // 4:,}", name),
                *(ms(times[:, 0]), ms(times[:, 1]), f"{ratio(times):.2f}×"),
                " / ".join(f"{run.peak() / 1e6:.3g}" for run in runs),
            )


def training():
    header = ["model", "parameters", "optimizer", "Optax ms", "gradtx ms", "ratio", "peak MB"]
    table("Whole training steps", header, rows())


if __name__ == "__main__":
    main(__doc__, training)
