// The XLA FFI handlers. One set serves every call; its attributes say which.
#pragma once

#include <functional>

#include "ffi/binding.h"

namespace jra {

// For a GPU: launches on XLA's stream, and may be captured into a graph.
XLA_FFI_Handler_Bundle StreamHandlers();
StateType SiteStateType();
// For XLA's CPU runtime: takes and returns a token, and returns when the result is there.
XLA_FFI_Handler_Bundle BlockingHandlers();
// Does nothing. The compiler pass orders loops and XLA's own collectives with it.
XLA_FFI_Handler* GateHandler();

// A program that is loaded rather than lowered calls this, if the runtime has never been started.
void OnFirstLoad(std::function<void()> start);

}  // namespace jra
