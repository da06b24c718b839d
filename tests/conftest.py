import gc
import types

import jax
import optax
import pytest
from hypothesis import settings
from jax._src import compiler, util

from gradtx import _cpu

jax.config.update("jax_num_cpu_devices", 16)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_check_tracer_leaks", True)
settings.register_profile("quick", max_examples=20, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Optax's Adam does not run under strict promotion, and many tests compare with it.
optax.tree.bias_correction = jax.numpy_dtype_promotion("standard")(optax.tree.bias_correction)
# The leak check also turns off JAX's caches, which doubles the suite's time. This keeps them.
UNCHECKED = {"check_tracer_leaks": types.SimpleNamespace(value=False)}
util.config = types.SimpleNamespace(**vars(util.config) | UNCHECKED)

# Compiling is most of the suite's time. These modules check the arithmetic or the buffers, so they
# keep the usual code generator and LLVM's optimisations. XLA's own passes run everywhere.
OPTIMISED = {"test_compute", "test_precision", "test_rules", "test_scratch", "test_storage"}
QUICK = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
# These see all devices, and so plain JAX. The rest run as on a machine with one CPU device.
PLAIN = {"test_sharding", "test_shard_map", "test_checkpoints"}
IS_ONE_CPU, OPTIONS = _cpu.is_one_cpu, compiler.get_compile_options


def always():
    return True


def quick_options(*args, env_options_overrides=None, **more):
    return OPTIONS(*args, env_options_overrides=QUICK | (env_options_overrides or {}), **more)


@pytest.fixture(autouse=True, scope="module")
def machine(request):
    name = request.path.stem
    jax.config.update("jax_disable_most_optimizations", name not in OPTIMISED)
    compiler.get_compile_options = OPTIONS if name in OPTIMISED else quick_options
    if (gate := IS_ONE_CPU if name in PLAIN else always) is not _cpu.is_one_cpu:
        _cpu.is_one_cpu = gate
        jax.clear_caches()


@pytest.fixture(autouse=True)
def quick_leak_checks():
    """Each check collects garbage, and need not search what earlier tests left."""
    gc.freeze()


@pytest.fixture
def lenient():
    """For tests of other code that does not run under strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
