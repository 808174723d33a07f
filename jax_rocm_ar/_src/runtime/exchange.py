"""Lets all processes tell each other small things, through the store of `jax.distributed`."""

import json
import time
from typing import Any

import jax

from jax_rocm_ar._src import compat
from jax_rocm_ar._src.errors import CollectiveError


class Exchange:
    """Every process makes the same series of `gather` calls."""

    def __init__(self, name: str, platform: str | None = None) -> None:
        self._prefix = f"jax_rocm_ar/{name}"
        self._step = 0
        self.process = jax.process_index(platform)
        self.processes = jax.process_count(platform)

    def gather(self, value: Any, seconds: float) -> list[Any]:
        """Returns each process's value, once all have given theirs."""
        text = json.dumps(value)
        if self.processes == 1:
            return [json.loads(text)]
        store = compat.key_value_store()
        store.key_value_set(self._key(self.process), text, allow_overwrite=True)
        deadline = time.monotonic() + seconds
        values = []
        for process in range(self.processes):
            milliseconds = max(1, int(1000 * (deadline - time.monotonic())))
            try:
                text = store.blocking_key_value_get(self._key(process), milliseconds)
            except jax.errors.JaxRuntimeError as error:
                raise CollectiveError(
                    f"init() waited {seconds:g} s for process {process}. "
                    "Every process must call jax_rocm_ar.init()."
                ) from error
            values.append(json.loads(text))
        self._step += 1
        return values

    def _key(self, process: int) -> str:
        return f"{self._prefix}/{self._step}/{process}"
