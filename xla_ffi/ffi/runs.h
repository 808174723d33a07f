// The calls in which the threads of a process's GPUs meet. A replayed graph calls none of our
// handlers, so these stay out of graphs. jax_rocm_ar/_src/compiler/runs.py writes them.
#pragma once

#include "ffi/binding.h"

namespace jra {

// Stands first in a program. XLA executes it after it has initialised every thunk, and destroys its
// state after the run's last launch.
XLA_FFI_Handler_Bundle RunHandlers();
StateType RunStateType();

// These stand in a loop's body and after the loop. XLA replays the body as a graph even in a
// program's first run.
XLA_FFI_Handler* IterationHandler();
XLA_FFI_Handler* LoopEndHandler();

}  // namespace jra
