"""Trains a small Flax network on handwritten digits with four optimizers.

Run it with `python -m gradtx.demo`. It needs the `demo` extra. The images are the UCI digits of
E. Alpaydin and C. Kaynak, as bundled with scikit-learn.
"""

import functools
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import gradtx

try:
    import flax.linen as nn
    from matplotlib.figure import Figure
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
    from tqdm import trange
except ModuleNotFoundError as error:
    raise SystemExit(f"{error}. In the checkout, run: pip install '.[demo]'") from None

EPOCHS = 60
BATCH = 64
OPTIMIZERS = {
    "SGD": gradtx.sgd(0.1),
    "Momentum": gradtx.sgd_momentum(0.5),
    "RMSProp": gradtx.rmsprop(1e-3),
    "Adam": gradtx.adam(3e-3),
}
MODEL = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(128), nn.relu, nn.Dense(10)])


class Digits(NamedTuple):
    images: Array
    labels: Array


class Result(NamedTuple):
    losses: list[float]
    accuracy: float
    seconds: float


def load() -> tuple[Digits, Digits]:
    """The training images, and a quarter held out."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images / 16, labels, random_state=0, stratify=labels)
    train_images, test_images, train_labels, test_labels = map(jnp.asarray, parts)
    return Digits(train_images, train_labels), Digits(test_images, test_labels)


def logits(params: Any, images: Array) -> Array:
    return jnp.asarray(MODEL.apply(params, images))


def loss(params: Any, data: Digits) -> Array:
    scores = logits(params, data.images)
    return optax.softmax_cross_entropy_with_integer_labels(scores, data.labels).mean()


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def epoch(tx: gradtx.Transformation, carry: Any, data: Digits, batches: Array) -> tuple[Any, Array]:
    """The params and state after one pass over the data, and the loss on all of it."""

    def step(carry: Any, rows: Array) -> tuple[Any, None]:
        params, state = carry
        grads = jax.grad(loss)(params, Digits(data.images[rows], data.labels[rows]))
        updates, state = tx.update(grads, state, params)
        return (gradtx.apply_updates(params, updates), state), None

    carry, _ = jax.lax.scan(step, carry, batches)
    return carry, loss(carry[0], data)


def train(name: str, tx: gradtx.Transformation, data: Digits, held_out: Digits) -> Result:
    params = MODEL.init(jax.random.key(0), data.images[:1])
    carry, losses = (params, tx.init(params)), [float(loss(params, data))]
    rng, size = np.random.default_rng(0), len(data.labels)
    start = time.perf_counter()
    progress = trange(EPOCHS, desc=f"{name:<8}", unit="epoch", ncols=90)
    for _ in progress:
        batches = rng.permutation(size)[: size - size % BATCH].reshape(-1, BATCH)
        carry, value = epoch(tx, carry, data, batches)
        losses.append(float(value))
        progress.set_postfix_str(f"loss {losses[-1]:.4f}", refresh=False)
    seconds = time.perf_counter() - start
    correct = logits(carry[0], held_out.images).argmax(-1) == held_out.labels
    return Result(losses, float(correct.mean()), seconds)


def plot(results: dict[str, Result], path: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, result in results.items():
        axes.semilogy(result.losses, label=f"{name}: {result.accuracy:.1%}")
    axes.set(xlabel="Epoch", ylabel="Training loss", title="Handwritten digits", xlim=(0, EPOCHS))
    axes.grid(alpha=0.3)
    axes.legend(title="Held-out accuracy")
    figure.savefig(path, dpi=130)


def main() -> None:
    data, held_out = load()
    print(f"Training on {len(data.labels)} images, with {len(held_out.labels)} held out.")
    results = {name: train(name, tx, data, held_out) for name, tx in OPTIMIZERS.items()}
    print(f"\n{'Optimizer':<10}{'Training loss':>15}{'Held-out accuracy':>20}{'Seconds':>10}")
    for name, (losses, accuracy, seconds) in results.items():
        print(f"{name:<10}{losses[-1]:>15.5f}{accuracy:>20.1%}{seconds:>10.1f}")
    path = Path("gradtx_demo.png").resolve()
    plot(results, path)
    print(f"\nTimes include compilation. The loss curves are in {path}")


if __name__ == "__main__":
    main()
