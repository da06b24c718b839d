"""The exponentially weighted average, with its bias correction and Nesterov blend."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx._inputs.checks import value_at
from gradtx._precision.rounding import add_dithered


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Decay:
    """The β of a moving average, as a setting for `lift`.

    Pass `Decay(0.9)`; the rule receives it ready for the current step. 1 - β is formed in double
    precision where β is known, so that β = 0.9999 loses no digits in float32.

    Args:
        keep: β, the share of the average that survives a step: a number or a schedule.
        bias_correction: Whether `correct` divides by the weight of the values seen so far.
        dithered: Whether changes below float32's resolution still add up. A β near 1 needs this
            to follow a series without noise, such as weights.
    """

    keep: Any
    bias_correction: bool = dataclasses.field(default=False, metadata={"static": True})
    dithered: bool = dataclasses.field(default=False, kw_only=True, metadata={"static": True})
    rate: Any = None
    """1 - β."""
    weight: Any = None
    """1 - βᵗ: the same average, taken over a series of ones. It stays right when β changes."""
    gain: Any = None
    """1 / weight, formed once for all leaves."""
    count: Any = None
    """The step that sets the dither."""

    def average(self, old: Any, value: Any) -> Array:
        """The average `old`, moved on by `value`."""
        plain = self.rate * value + self.keep * old  # In this order, leaves share their kernels.
        if not self.dithered:
            return plain
        slow = add_dithered(old, self.rate * (value - old), self.count)
        return jnp.where(self.rate < 2**-10, slow, plain)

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
        weight = self.average(weight, 1.0)
        return dataclasses.replace(self, weight=weight, gain=1 / weight)

    def at(self, count: Any) -> "Decay":
        """This decay with the value of any schedule at step `count`."""
        keep = value_at(self.keep, count)
        rate = 1 - keep if self.rate is None else self.rate
        return dataclasses.replace(
            self, keep=keep, rate=rate, count=count if self.dithered else None
        )

    def __repr__(self) -> str:
        return repr(self.keep) + (" (corrected)" if self.bias_correction else "")


def setting_at(setting: Any, count: Any) -> Any:
    """A number, schedule or decay, or a dict of them, as it is at step `count`."""
    if isinstance(setting, dict):
        return {name: setting_at(value, count) for name, value in setting.items()}
    return setting.at(count) if isinstance(setting, Decay) else value_at(setting, count)


def advance_decays(settings: dict[str, Any], state: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The settings and the scalars, with each bias correction moved on by one step."""
    names = [name for name in settings if getattr(settings[name], "bias_correction", False)]
    names = [name for name in names if f"{name}_weight" in state]
    decays = {name: settings[name].advance(state[f"{name}_weight"]) for name in names}
    return settings | decays, state | {f"{name}_weight": x.weight for name, x in decays.items()}


def split_settings(settings: dict[str, Any]) -> tuple[dict[str, Any], tuple[tuple[str, Any], ...]]:
    """The settings that may be traced, and those that shape the program."""
    kinds = float, jax.Array, Decay, dict
    traced = {
        name: value
        for name, value in settings.items()
        if isinstance(value, kinds) or (callable(value) and not isinstance(value, type))
    }
    return traced, tuple((name, value) for name, value in settings.items() if name not in traced)
