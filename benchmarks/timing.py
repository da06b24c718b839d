"""Timing in turns, so that the drift of a shared machine cancels in the ratios."""

import argparse
import gc
import os
import platform
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.trees import fill


def clock(function, calls=1):
    """Seconds per call when the calls follow each other as in a training loop."""
    start = time.perf_counter()
    for _ in range(calls):
        result = function()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def in_turns(functions, rounds=15, multiple=1, turn=0.03):
    """Seconds per call, by round and function.

    A turn is one call to warm the caches, then a multiple of `multiple` calls that lasts about
    `turn` seconds.
    """
    for function in functions:
        clock(function)
    calls = [multiple * max(1, round(turn / clock(f) / multiple)) for f in functions]
    times = np.empty((rounds, len(functions)))
    for r in range(rounds):
        for k in np.roll(range(len(functions)), r):
            clock(functions[k])
            times[r, k] = clock(functions[k], calls[k])
    return times


def ratio(times, top=0, bottom=1):
    """The median over the rounds of one function's time over another's."""
    return float(np.median(times[:, top] / times[:, bottom]))


class Step:
    """`update` and `apply_updates` from one library. Each call is one more step."""

    def __init__(self, library, tx, shapes, dtype=jnp.float32, jit=True, sharding=None):
        def step(params, state, grads):
            updates, state = tx.update(grads, state, params)
            return library.apply_updates(params, updates), state

        self.params, self.grads = fill(shapes, 0, dtype), fill(shapes, 1, dtype)
        self.params, self.grads = jax.device_put((self.params, self.grads), sharding)
        self.state = jax.tree.map(jnp.copy, tx.init(self.params))  # Some alias the params.
        self.step = jax.jit(step, donate_argnums=(0, 1)) if jit else step

    def __call__(self):
        self.params, self.state = self.step(self.params, self.state, self.grads)
        return self.params, self.state

    def scratch(self):
        """The bytes of temporary buffers in the compiled step."""
        compiled = self.step.lower(self.params, self.state, self.grads).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    def first_call(self):
        """Seconds to trace, to lower and to compile, with nothing cached."""
        jax.clear_caches()
        gc.collect()
        marks = [time.perf_counter()]
        stage = self.step.trace(self.params, self.state, self.grads)
        for method in ("lower", "compile"):
            marks.append(time.perf_counter())
            stage = getattr(stage, method)()
        return np.diff([*marks, time.perf_counter()])


class Stream:
    """`a += b` in place on arrays far larger than the caches: the machine's memory bandwidth."""

    def __init__(self, size=1 << 26):
        self.a, self.b, self.bytes = jnp.ones(size), jnp.ones(size), 3 * 4 * size
        self.add = jax.jit(jnp.add, donate_argnums=0)

    def __call__(self):
        self.a = self.add(self.a, self.b)
        return self.a


def machine():
    return (
        f"{jax.devices()[0].device_kind} ({platform.machine()}, {os.cpu_count()} cores), "
        f"Python {platform.python_version()}, jax {jax.__version__}, Optax {optax.__version__}"
    )


def table(title, header, rows):
    """Prints a Markdown table, each row as soon as it is measured."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def ms(times):
    return f"{1e3 * np.median(times):.3g}"


def main(description, *sections):
    """Runs the sections named on the command line, or all."""
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", metavar="|".join(by_name))
    chosen = parser.parse_args().sections or by_name
    print(machine())
    for name in chosen:
        by_name[name]()
