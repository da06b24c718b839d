"""Chains and wrappers as the manual describes them, in plain float64 NumPy.

Each node builds the gradtx transformation that it stands for, and takes the same steps itself.
`number` turns a setting into what gradtx is given, which may be traced.
"""

import dataclasses

import numpy as np
import optax

import gradtx

LEAVES = frozenset("abc")


@dataclasses.dataclass
class Update:
    """One update under way. A leaf without a gradient has no direction."""

    params: dict
    directions: dict
    gradients: dict = dataclasses.field(default_factory=dict)
    skipped: list = dataclasses.field(default_factory=list)
    """The leaves of each guard that has skipped this step."""


def as_tree(leaves):
    return {name: name in leaves for name in LEAVES}


@dataclasses.dataclass
class Node:
    def children(self):
        return []

    def frozen(self):
        return set().union(*(child.frozen() for child in self.children()))

    def walk(self):
        return [self, *(node for child in self.children() for node in child.walk())]

    def start(self, leaves):
        self.leaves, self.weight, self.kept = leaves, 0.0, dict.fromkeys(leaves, 0.0)
        for child in self.children():
            child.start(leaves)

    def run(self, update):
        if not any(self.leaves <= leaves for leaves in update.skipped):
            self.act(update, {k: x for k, x in update.directions.items() if k in self.leaves})

    def act(self, update, given):
        update.directions |= {k: self.edit(update, k, x) for k, x in given.items()}


@dataclasses.dataclass
class Momentum(Node):
    decay: float

    def build(self, number):
        return gradtx.scale_by_momentum(number(self.decay), bias_correction=True)

    def act(self, update, given):
        self.weight = self.decay * self.weight + 1 - self.decay
        super().act(update, given)

    def edit(self, update, leaf, x):
        update.gradients.setdefault(leaf, x)
        self.kept[leaf] = self.decay * self.kept[leaf] + (1 - self.decay) * x
        return self.kept[leaf] / self.weight


@dataclasses.dataclass
class Rms(Node):
    decay: float

    def build(self, number):
        return gradtx.scale_by_rms(number(self.decay), number(0.1))

    def edit(self, update, leaf, x):
        square = abs(update.gradients.get(leaf, x)) ** 2
        self.kept[leaf] = self.decay * self.kept[leaf] + (1 - self.decay) * square
        return x / (np.sqrt(self.kept[leaf]) + 0.1)


@dataclasses.dataclass
class WeightDecay(Node):
    strength: float

    def build(self, number):
        return gradtx.add_decayed_weights(number(self.strength))

    def edit(self, update, leaf, x):
        return x + self.strength * update.params[leaf]


@dataclasses.dataclass
class Clip(Node):
    limit: float

    def build(self, number):
        return gradtx.clip_by_global_norm(number(self.limit))

    def act(self, update, given):
        norm = np.sqrt(sum(np.sum(abs(x) ** 2) for x in given.values()))
        update.directions |= {
            k: x * self.limit / np.maximum(norm, self.limit) for k, x in given.items()
        }


@dataclasses.dataclass
class OptaxTrace(Node):
    """An Optax stage takes a missing gradient as zeros, and the leaf stays put all the same."""

    def build(self, number):
        return optax.trace(0.5)

    def act(self, update, given):
        self.kept = {k: 0.5 * x + given.get(k, 0) for k, x in self.kept.items()}
        update.directions |= {k: self.kept[k] for k in given}


@dataclasses.dataclass
class Scale(Node):
    factor: float
    spelling: str = "scale"

    def build(self, number):
        rate = -self.factor
        return {
            "scale": lambda: gradtx.scale(number(self.factor)),
            "sgd": lambda: gradtx.sgd(number(rate)),
            "injected": lambda: gradtx.inject_hyperparams(gradtx.sgd)(number(rate)),
            "optax": lambda: optax.sgd(rate),
            "declared": lambda: gradtx.declare(optax.sgd(rate), "step"),
        }[self.spelling]()

    def edit(self, update, leaf, x):
        return self.factor * x


@dataclasses.dataclass
class Chain(Node):
    first: Node
    second: Node

    def children(self):
        return [self.first, self.second]

    def build(self, number):
        return gradtx.chain(self.first.build(number), self.second.build(number))

    def run(self, update):
        for child in self.children():
            child.run(update)


@dataclasses.dataclass
class Partition(Chain):
    mask: frozenset

    def frozen(self):
        return (self.first.frozen() & self.mask) | (self.second.frozen() - self.mask)

    def start(self, leaves):
        self.first.start(leaves & self.mask)
        self.second.start(leaves - self.mask)

    def build(self, number):
        parts = {True: self.first.build(number), False: self.second.build(number)}
        return gradtx.partition(parts, as_tree(self.mask))


@dataclasses.dataclass
class Wrapper(Node):
    inner: Node

    def children(self):
        return [self.inner]

    def run(self, update):
        self.inner.run(update)


@dataclasses.dataclass
class Masked(Wrapper):
    mask: frozenset
    is_optimizer: bool

    def frozen(self):
        return self.inner.frozen() | (LEAVES - self.mask if self.is_optimizer else set())

    def start(self, leaves):
        self.inner.start(leaves & self.mask)

    def build(self, number):
        return gradtx.masked(self.inner.build(number), as_tree(self.mask))


@dataclasses.dataclass
class Freeze(Wrapper):
    mask: frozenset

    def frozen(self):
        return self.inner.frozen() | self.mask

    def build(self, number):
        return gradtx.freeze(self.inner.build(number), sorted(self.mask))


@dataclasses.dataclass
class Inject(Wrapper):
    """Injects a factor of 1 on all of the inner settings."""

    def build(self, number):
        def factory(one):
            return self.inner.build(lambda value: value * one)

        return gradtx.inject_hyperparams(factory)(number(1.0))


@dataclasses.dataclass
class Guard(Wrapper):
    def build(self, number):
        return gradtx.skip_nonfinite(self.inner.build(number))

    def run(self, update):
        if not all(np.isfinite(x).all() for k, x in update.directions.items() if k in self.leaves):
            update.skipped.append(self.leaves)
            update.directions = {k: x for k, x in update.directions.items() if k not in self.leaves}
        self.inner.run(update)


@dataclasses.dataclass
class Accumulate(Wrapper):
    steps: int
    run = Node.run

    def start(self, leaves):
        super().start(leaves)
        self.window = []

    def build(self, number):
        return gradtx.accumulate(self.inner.build(number), number(self.steps))

    def act(self, update, given):
        self.window.append(given)
        means = {k: sum(x.get(k, 0) for x in self.window) / self.steps for k in self.leaves}
        means = {k: x for k, x in means.items() if k in given or np.any(x != 0)}
        inner = Update(update.params, dict(means))
        if is_due := len(self.window) == self.steps:
            self.window = []
            self.inner.run(inner)
        for k in means:
            update.directions[k] = inner.directions.get(k) if is_due else np.zeros(2)
            update.gradients.pop(k, None)
        update.directions = {k: x for k, x in update.directions.items() if x is not None}
        update.skipped += inner.skipped


@dataclasses.dataclass
class Average(Wrapper):
    """Keeps the weights that it saw. The first are the initial ones, which are not averaged."""

    def start(self, leaves):
        super().start(leaves)
        self.seen = []

    def build(self, number):
        return gradtx.average_params(self.inner.build(number), number(0.5))

    def run(self, update):
        self.inner.run(update)
        Node.run(self, update)

    def act(self, update, given):
        self.seen.append(update.params)

    def evaluate(self, params):
        series = [*self.seen[1:], params]
        weights = 0.5 ** np.arange(len(series))[::-1]
        return {k: np.average([x[k] for x in series], 0, weights) for k in self.leaves}
