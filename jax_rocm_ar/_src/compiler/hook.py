"""Our compiler pass, as XLA calls it: with every partitioned module of a platform."""

from jax_rocm_ar._src import compat, native
from jax_rocm_ar._src.compiler import hlo, ordering, schema


def _rewrite_for_cpu(serialized: bytes) -> bytes | None:
    if native.TARGET_PREFIX.encode() not in serialized:
        return None
    module = schema.Module.FromString(serialized)
    if not any(hlo.is_our_collective(i) for c in module.computations for i in c.instructions):
        return None
    ordering.order_collectives(module)
    return module.SerializeToString()


def register(platform: str) -> None:
    compat.register_cpu_pass("jax_rocm_ar", _rewrite_for_cpu)
