import jax
import pytest
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 4)
settings.register_profile("quick", max_examples=20, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


# Compiling is most of the suite's time. These modules check the arithmetic itself, so they keep
# LLVM's optimisations; XLA's own passes run everywhere.
OPTIMISED = {"test_compute", "test_precision", "test_rules", "test_storage"}


@pytest.fixture(autouse=True, scope="module")
def compile_quickly(request):
    jax.config.update("jax_disable_most_optimizations", request.path.stem not in OPTIMISED)
