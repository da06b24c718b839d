"""Orthogonalised directions."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from jax import Array

from gradtx._compute.arithmetic import divide, sqrt, square
from gradtx._compute.sharding import zeros_like
from gradtx._core.decay import Decay
from gradtx._core.leaf import Leaf
from gradtx._core.lift import lift
from gradtx._core.state import State
from gradtx._core.transformation import Transformation, transformation
from gradtx._inputs.checks import Count, Fraction, InputError, NonNegative
from gradtx._matrix.polar import ORIGINAL, Polynomial, polar, polar_express
from gradtx._routing.axes import MatrixAxes, with_norm_of
from gradtx._routing.routing import Routing

Coefficients = Literal["polar_express_9", "polar_express", "original"] | Polynomial
Scaling = Literal["adamw", "original", "spectral", "none"]

_SCALINGS = {
    "adamw": lambda fan_in, fan_out: 0.2 * max(fan_in, fan_out) ** 0.5,
    "original": lambda fan_in, fan_out: max(1, fan_out / fan_in) ** 0.5,
    "spectral": lambda fan_in, fan_out: (fan_out / fan_in) ** 0.5,
    "none": lambda fan_in, fan_out: 1,
}


_TABLES: dict[Any, Callable[[int], Sequence[Polynomial]]] = {
    "polar_express_9": lambda passes: polar_express(passes, max(1.5e-3, 9.0**-passes), degree=9),
    "polar_express": polar_express,
    "original": lambda passes: [ORIGINAL] * passes,
}


def _orthogonalize(leaf: Leaf, state: State, ns_coeffs: Any, ns_steps: int, scaling: str) -> Array:
    x = leaf.as_matrices(leaf.direction, spread=True)
    table = _TABLES[ns_coeffs](ns_steps) if ns_coeffs in _TABLES else [ns_coeffs] * ns_steps
    result = polar(x, table, tight=ns_coeffs in ("polar_express_9", "polar_express"))
    return leaf.from_matrices(result) * _SCALINGS[scaling](*x.shape[-2:])


@transformation
def orthogonalize(
    ns_coeffs: Coefficients = "polar_express_9",
    ns_steps: Count | None = None,
    scaling: Scaling = "adamw",
    *,
    routing: Routing = None,
) -> Transformation:
    """Replaces each hidden matrix's direction with its polar factor, UVᵀ, approximately.

    Args:
        ns_coeffs: The polynomial of each pass. "polar_express" has the published quintics;
            "polar_express_9" has polynomials of degree 9, built the same way, which need fewer
            products for the same result; "original" is Muon's first quintic. Or pass an (a, b, c).
        ns_steps: The number of passes: by default 3 of degree 9, or 5 quintics. One more pass
            brings the result much nearer.
        scaling: The factor on the result. "adamw" is 0.2√max(in, out), which gives it the RMS of
            an AdamW step; "original" is √max(1, out/in); "spectral" is √(out/in); "none" is 1.
        routing: As in `route_matrices`.
    """
    if scaling not in _SCALINGS:
        raise InputError(f"scaling must be one of {list(_SCALINGS)}, but is {scaling!r}.")
    own = (
        isinstance(ns_coeffs, tuple)
        and [isinstance(x, int | float) for x in ns_coeffs] == [True] * 3
    )
    if not own and ns_coeffs not in list(_TABLES):
        raise InputError(f"ns_coeffs must be in {list(_TABLES)} or three numbers: {ns_coeffs!r}.")
    ns_steps = ns_steps or (3 if ns_coeffs == "polar_express_9" else 5)
    settings: dict[str, Any] = {"ns_coeffs": ns_coeffs, "ns_steps": ns_steps, "scaling": scaling}
    return lift(_orthogonalize, kind="gradient", matrices=routing, **settings)


def _neuron_zeros(param: Array, axes: MatrixAxes) -> Array:
    return zeros_like(param, param.real.dtype).sum(axes.inputs, keepdims=True)


def _scale_by_neuron_rms(leaf: Leaf, state: State, decay: Decay, eps: Array) -> Array:
    assert leaf.axes
    x = leaf.direction
    state.nu = decay.average(state.nu, square(x).mean(leaf.axes.inputs, keepdims=True))
    even = leaf.as_matrices(divide(x, sqrt(state.nu) + eps))
    return leaf.from_matrices(with_norm_of(leaf.as_matrices(x), even))


@transformation
def scale_by_neuron_rms(
    decay: Fraction = 0.95, eps: NonNegative = 1e-8, *, routing: Routing = None
) -> Transformation:
    """Evens out the steps of a hidden matrix's output neurons, and keeps its norm (NorMuon)."""
    settings: dict[str, Any] = {"decay": Decay(decay), "eps": eps, "state": {"nu": _neuron_zeros}}
    return lift(_scale_by_neuron_rms, kind="gradient", matrices=routing, **settings)
