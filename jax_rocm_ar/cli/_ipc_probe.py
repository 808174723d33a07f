"""What `doctor` runs under `launch`, whose `init` has already tested the pair."""

import sys

import jax

from jax_rocm_ar._src.runtime import lifecycle

if __name__ == "__main__":
    topology = lifecycle.start_if_alone(lifecycle.default_platform())
    problem = topology.problem or next(iter(topology.closed.values()), "")
    if jax.process_index() == 0:
        print(problem)
    sys.exit(bool(problem))
