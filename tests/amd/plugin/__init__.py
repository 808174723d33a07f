"""Runs JAX's real ROCm plugin, with no GPU, over a driver that checks the order of its calls."""
