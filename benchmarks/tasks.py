"""Two small training tasks on real data, and a loop that times them."""

import dataclasses
import functools
import time
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

CONTEXT = 64


class Block(nn.Module):
    heads: int = 4

    @nn.compact
    def __call__(self, x):
        width, y = x.shape[-1], nn.LayerNorm()(x)
        q, k, v = (
            nn.Dense(width, name=name)(y).reshape(*y.shape[:2], self.heads, -1)
            for name in ("query", "key", "value")
        )
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x += nn.Dense(width, name="out")(y)
        y = nn.gelu(nn.Dense(4 * width, name="up")(nn.LayerNorm()(x)))
        return x + nn.Dense(width, name="down")(y)


class Transformer(nn.Module):
    width: int = 96
    layers: int = 2

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(256, self.width)(tokens)
        x += nn.Embed(CONTEXT, self.width)(jnp.arange(tokens.shape[1]))
        for _ in range(self.layers):
            x = Block()(x)
        return nn.Dense(256, name="head")(nn.LayerNorm()(x))


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x.reshape(len(x), -1)
        for _ in range(2):
            x = nn.relu(nn.Dense(64)(x))
        return nn.Dense(10, name="head")(x)


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width, stride in [(16, 1), (32, 2), (32, 1)]:
            x = nn.relu(nn.Conv(width, (3, 3), stride)(x))
        x = nn.relu(nn.Dense(64)(x.reshape(len(x), -1)))
        return nn.Dense(10, name="head")(x)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    model: nn.Module
    draw: callable
    """A training batch of inputs and labels, from a NumPy generator."""
    held_out: tuple

    def loss(self, params, batch):
        logits = self.model.apply({"params": optax.tree.cast(params, jnp.float32)}, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    @functools.cached_property
    def validate(self):
        return functools.partial(jax.jit(self.loss), batch=self.held_out)

    @functools.cache  # noqa: B019
    def init(self, seed):
        return jax.jit(self.model.init)(jax.random.key(seed), self.held_out[0][:1])["params"]


def text(width=96, layers=2):
    """Next-byte prediction on the Python language reference, as `help()` ships it."""
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # Topics overlap.
    data = np.frombuffer("\n\n".join(paragraphs).encode(), np.uint8).astype(np.int32)
    pages = data[: len(data) // 1040 * 1040].reshape(-1, 1040)
    train, held_out = np.delete(pages, np.s_[::10], 0).ravel(), pages[::10].reshape(-1, CONTEXT + 1)

    def draw(rng):
        rows = train[rng.integers(len(train) - CONTEXT, size=(32, 1)) + np.arange(CONTEXT + 1)]
        return rows[:, :-1], rows[:, 1:]

    return Task(Transformer(width, layers), draw, (held_out[:, :-1], held_out[:, 1:]))


def images(model=None):
    """The UCI digits of E. Alpaydin and C. Kaynak, shifted at random by up to a pixel."""
    pixels, labels = load_digits(return_X_y=True)
    padded = np.pad(pixels.reshape(-1, 8, 8, 1) / 16, [(0, 0), (2, 2), (2, 2), (0, 0)]).astype("f4")
    train = np.delete(np.arange(len(labels)), np.s_[::4])

    def draw(rng):
        rows, shifts = rng.choice(train, 64), rng.integers(3, size=(64, 2))
        crops = [padded[i, y : y + 10, x : x + 10] for i, (y, x) in zip(rows, shifts, strict=True)]
        return np.stack(crops), labels[rows]

    return Task(model or ConvNet(), draw, (padded[::4, 1:11, 1:11], labels[::4]))


class Trainer:
    """Trains with clipping, a 10% warm-up and a linear decay. It compiles once for all runs."""

    def __init__(self, task, library, make, dtype=jnp.float32):
        def build(rate, steps):
            def schedule(count):
                rise, fall = (count + 1) / (0.1 * steps), (steps - count) / (0.9 * steps)
                return rate * jnp.minimum(1, jnp.minimum(rise, fall))

            return library.chain(library.clip_by_global_norm(1.0), make(schedule))

        def step(params, state, batch, rate, steps):
            grads = jax.grad(task.loss)(params, batch)
            updates, state = build(rate, steps).update(grads, state, params)
            return library.apply_updates(params, updates), state

        self.task, self.dtype, self.init = task, dtype, build(1.0, 1).init
        self.step = jax.jit(step, donate_argnums=(0, 1))

    def start(self, seed):
        params = jax.tree.map(lambda x: jnp.array(x, self.dtype), self.task.init(seed))
        return params, self.init(params)

    def laps(self, rate, steps, seed, count):
        """Yields (step, seconds of training, params) `count` times. Compilation is not timed."""
        rng = np.random.default_rng(seed)
        batches = [self.task.draw(rng) for _ in range(steps)]
        jax.block_until_ready(self.step(*self.start(seed), batches[0], rate, steps))
        carry, seconds = self.start(seed), 0.0
        for lap in np.array_split(np.arange(steps), count):
            begin = time.perf_counter()
            for k in lap:
                carry = self.step(*carry, batches[k], rate, steps)
            jax.block_until_ready(carry)
            seconds += time.perf_counter() - begin
            yield int(lap[-1]) + 1, seconds, carry[0]

    def final_loss(self, rate, steps, seed=0):
        ((_, _, params),) = self.laps(rate, steps, seed, 1)
        return float(self.task.validate(params))
