"""The exponentially weighted average, with its bias correction and Nesterov blend."""

import dataclasses
import functools
from typing import Any

import jax
from jax import Array

from gradtx._core.stage import value_at


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Decay:
    """The β of a moving average, as a setting for `lift`.

    Pass `Decay(0.9)`; the rule receives it ready for the current step. 1 - β is formed in double
    precision where β is known, so that β = 0.9999 loses no digits in float32.

    Args:
        keep: β, the share of the average that survives a step: a number or a schedule.
        bias_correction: Whether `correct` divides by the weight of the values seen so far.
    """

    keep: Any
    bias_correction: bool = dataclasses.field(default=False, metadata={"static": True})
    rate: Any = None
    """1 - β."""
    weight: Any = None
    """1 - βᵗ: the same average, taken over a series of ones. It stays right when β changes."""
    gain: Any = None
    """1 / weight, formed once for all leaves."""

    def average(self, old: Array | float, value: Array | float) -> Array:
        """The average `old`, moved on by `value`."""
        return self.keep * old + self.rate * value

    def correct(self, average: Array) -> Array:
        """`average` without its bias toward zero, if `bias_correction` is on."""
        return average * self.gain if self.bias_correction else average

    def look_ahead(self, average: Array, value: Array) -> Array:
        """Nesterov's blend: the corrected average if the next value were `value` again."""
        ahead = self.advance(self.weight)
        return self.average(ahead.correct(average), self.correct(value))

    def advance(self, weight: Any) -> "Decay":
        """This decay for the step after the one that left `weight`."""
        if not self.bias_correction:
            return self
        weight, gain = _advance(self.keep, self.rate, weight)
        return dataclasses.replace(self, weight=weight, gain=gain)

    def at(self, count: Any) -> "Decay":
        """This decay with the value of any schedule at step `count`."""
        keep = value_at(self.keep, count)
        return dataclasses.replace(
            self, keep=keep, rate=1 - keep if self.rate is None else self.rate
        )

    def __repr__(self) -> str:
        return repr(self.keep) + (" (corrected)" if self.bias_correction else "")


@functools.partial(jax.jit, inline=True)
def _advance(keep: Array, rate: Array, weight: Array) -> tuple[Array, Array]:
    weight = Decay(keep, rate=rate).average(weight, 1.0)
    return weight, 1 / weight
