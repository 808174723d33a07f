import jax
import pytest


@pytest.fixture(autouse=True)
def eight_cpu_devices():
    if jax.default_backend() != "cpu" or jax.local_device_count() < 8:
        pytest.skip("needs 8 CPU devices in one process")
