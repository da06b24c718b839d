"""Gradient transformations for JAX."""

from gradtx._core.decay import Decay
from gradtx._core.lifting import Leaf
from gradtx._core.slots import Moment, State
from gradtx._core.stage import ChainState
from gradtx._core.transformation import Transformation, apply_updates, chain, lift
from gradtx._optimizers.adam import adam, adamw
from gradtx._optimizers.classic import rmsprop, sgd, sgd_momentum
from gradtx._stages.clipping import clip, clip_by_global_norm, global_norm
from gradtx._stages.moments import ewa, scale_by_momentum, scale_by_rms
from gradtx._stages.scaling import add_decayed_weights, scale, scale_by_learning_rate

__all__ = [
    "ChainState",
    "Decay",
    "Leaf",
    "Moment",
    "State",
    "Transformation",
    "adam",
    "adamw",
    "add_decayed_weights",
    "apply_updates",
    "chain",
    "clip",
    "clip_by_global_norm",
    "ewa",
    "global_norm",
    "lift",
    "rmsprop",
    "scale",
    "scale_by_learning_rate",
    "scale_by_momentum",
    "scale_by_rms",
    "sgd",
    "sgd_momentum",
]
