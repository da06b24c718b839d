"""Gradient transformations for JAX."""

from gradtx._core.decay import Decay
from gradtx._core.leaf import Leaf
from gradtx._core.lift import lift, lift_tree
from gradtx._core.signals import Signals
from gradtx._core.stage import ChainState
from gradtx._core.state import Moment, State
from gradtx._core.transformation import Transformation, chain, declare
from gradtx._core.updates import apply_updates
from gradtx._matrix.kronecker import scale_by_shampoo, scale_by_soap
from gradtx._matrix.muon import orthogonalize, scale_by_neuron_rms
from gradtx._optimizers.adam import adabelief, adam, adamax, adamw, ademamix, amsgrad, nadam, radam
from gradtx._optimizers.classic import adadelta, adagrad, lion, rmsprop, sgd, sgd_momentum, sign_sgd
from gradtx._optimizers.layerwise import adafactor, lamb, lars
from gradtx._optimizers.matrix import muon, shampoo, soap
from gradtx._optimizers.self_tuning import prodigy, schedule_free_adamw
from gradtx._routing.axes import MatrixAxes
from gradtx._stages.clipping import clip, clip_by_global_norm, global_norm
from gradtx._stages.layerwise import cautious
from gradtx._stages.moments import ewa, scale_by_momentum, scale_by_rms
from gradtx._stages.scaling import add_decayed_weights, scale, scale_by_learning_rate
from gradtx._tools.description import describe
from gradtx._tools.evaluation import eval_params
from gradtx._tools.metrics import metrics
from gradtx._tools.migration import from_optax_state
from gradtx._wrappers.accumulation import accumulate
from gradtx._wrappers.averaging import average_params
from gradtx._wrappers.guards import skip_nonfinite, skip_spikes
from gradtx._wrappers.injection import inject_hyperparams
from gradtx._wrappers.selection import freeze, masked, partition, route_matrices
from gradtx.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    exponential_decay,
    join_schedules,
    linear_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_stable_decay_schedule,
)

__all__ = [
    "ChainState",
    "Decay",
    "Leaf",
    "MatrixAxes",
    "Moment",
    "Signals",
    "State",
    "Transformation",
    "accumulate",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "add_decayed_weights",
    "ademamix",
    "amsgrad",
    "apply_updates",
    "average_params",
    "cautious",
    "chain",
    "clip",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_decay_schedule",
    "declare",
    "describe",
    "eval_params",
    "ewa",
    "exponential_decay",
    "freeze",
    "from_optax_state",
    "global_norm",
    "inject_hyperparams",
    "join_schedules",
    "lamb",
    "lars",
    "lift",
    "lift_tree",
    "linear_schedule",
    "lion",
    "masked",
    "metrics",
    "muon",
    "nadam",
    "orthogonalize",
    "partition",
    "prodigy",
    "radam",
    "rmsprop",
    "route_matrices",
    "scale",
    "scale_by_learning_rate",
    "scale_by_momentum",
    "scale_by_neuron_rms",
    "scale_by_rms",
    "scale_by_shampoo",
    "scale_by_soap",
    "schedule_free_adamw",
    "sgd",
    "sgd_momentum",
    "shampoo",
    "sign_sgd",
    "skip_nonfinite",
    "skip_spikes",
    "soap",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_stable_decay_schedule",
]
