"""A decode step of examples/llama.py in each of its modes, with seeded weights.

Runs alone or under `jax-rocm-ar launch`.
"""

import argparse
import functools
import os
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import results

from jax_rocm_ar.cli import _arguments
from jax_rocm_ar.cli._ranks import Ranks

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import generation
import llama_model
import llama_weights

SAMPLES, TOKENS, PROMPT_TOKENS = 11, 64, 8


def sample(decoders: dict[str, Any], start: Any, batch: int) -> dict[str, list[float]]:
    """Microseconds for a step. The modes take turns."""
    samples: dict[str, list[float]] = {mode: [] for mode in decoders}
    for _ in range(SAMPLES):
        for mode, decode in decoders.items():
            tokens_per_second, _ = generation.time_decoding(decode, start())
            samples[mode].append(1e6 * batch / tokens_per_second)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_arguments(parser)
    parser.add_argument("--shape", choices=llama_weights.SHAPES, default="smollm2-135m")
    parser.add_argument("--batch", type=_arguments.positive_int, default=1)
    arguments = parser.parse_args()
    ranks = Ranks(arguments)
    mesh = jax.sharding.Mesh(np.array(ranks.devices), (llama_model.AXIS,))
    config = llama_weights.SHAPES[arguments.shape]
    dtype = jnp.dtype("float32" if jax.default_backend() == "cpu" else "bfloat16")
    weights = llama_weights.seeded(config, mesh, dtype)
    prompts = np.ones((arguments.batch, PROMPT_TOKENS), np.int32)
    decoders = {
        mode: functools.partial(llama_model.decoder(config, mesh, mode), weights)
        for mode in llama_model.MODES
    }
    start = functools.partial(llama_model.initial_state, config, mesh, dtype, prompts, TOKENS)
    for decode in decoders.values():
        jax.block_until_ready(decode(start()))
    samples = sample(decoders, start, arguments.batch)
    graphs = "--xla_gpu_enable_command_buffer=" not in os.environ.get("XLA_FLAGS", "").split()
    case = {"shape": arguments.shape, "batch": arguments.batch, "graphs": graphs}
    results.Results(ranks, arguments).add(samples, **case)


if __name__ == "__main__":
    main()
