import jax
import optax
import pytest
from hypothesis import settings

from gradtx import _cpu

jax.config.update("jax_num_cpu_devices", 16)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_check_tracer_leaks", False)
settings.register_profile("quick", max_examples=20, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


# Optax's Adam does not run under strict promotion, and many tests compare with it.
optax.tree.bias_correction = jax.numpy_dtype_promotion("standard")(optax.tree.bias_correction)


@pytest.fixture
def lenient():
    """For tests of other code that does not run under strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


# Compiling is most of the suite's time. These modules check the arithmetic itself, so they keep
# LLVM's optimisations; XLA's own passes run everywhere.
OPTIMISED = {"test_compute", "test_precision", "test_rules", "test_storage"}
# These see all devices, and so plain JAX. The rest run as on a machine with one CPU device.
PLAIN = {"test_sharding", "test_checkpoints"}
IS_ONE_CPU = _cpu.is_one_cpu


@pytest.fixture(autouse=True, scope="module")
def machine(request):
    name = request.path.stem
    jax.config.update("jax_disable_most_optimizations", name not in OPTIMISED)
    gate = IS_ONE_CPU if name in PLAIN else always
    if gate is not _cpu.is_one_cpu:
        _cpu.is_one_cpu = gate
        jax.clear_caches()


def always():
    return True
