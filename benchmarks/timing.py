"""Timing in turns, so that the drift of a shared machine cancels in the ratios."""

import argparse
import os
import platform
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax


def clock(function, calls=1):
    """Seconds per call when the calls follow each other as in a training loop."""
    start = time.perf_counter()
    for _ in range(calls):
        result = function()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def in_turns(functions, rounds=15, multiple=1, turn=0.03, budget=np.inf):
    """Seconds per call, by round and function.

    A turn is a multiple of `multiple` calls that lasts about `turn` seconds. Where calls are
    quicker than that, an untimed one first brings their arrays back into the caches. Rounds stop
    early, but not before the second, once they have taken `budget` seconds.
    """
    for function in functions:
        clock(function)
    once = [clock(function) for function in functions]
    calls = [multiple * max(1, round(turn / seconds / multiple)) for seconds in once]
    times, start = np.empty((rounds, len(functions))), time.perf_counter()
    for r in range(rounds):
        if r > 1 and time.perf_counter() - start > budget:
            return times[:r]
        for k in np.roll(range(len(functions)), r):
            if once[k] < turn:
                clock(functions[k])
            times[r, k] = clock(functions[k], calls[k])
    return times


def ratio(times, top=0, bottom=1):
    """The median over the rounds of one function's time over another's."""
    return float(np.median(times[:, top] / times[:, bottom]))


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
