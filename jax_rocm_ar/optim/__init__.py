"""Adam and LAMB whose state is sharded over the data-parallel ranks. See docs/optimizers.md."""

from jax_rocm_ar._src.optim.constructors import distributed_adam, distributed_lamb
from jax_rocm_ar._src.optim.optimizer import DistributedOptimizer
from jax_rocm_ar._src.optim.state import OptimizerState

__all__ = ["DistributedOptimizer", "OptimizerState", "distributed_adam", "distributed_lamb"]
