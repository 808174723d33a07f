"""Symmetric memory: buffers that every rank of a group holds, and that its peers read and write."""

from jax_rocm_ar._src.base.build import include_dir
from jax_rocm_ar._src.symmetric.buffer import Buffer
from jax_rocm_ar._src.symmetric.pool import Pool, empty

__all__ = ["Buffer", "Pool", "empty", "include_dir"]
