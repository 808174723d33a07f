// The XLA FFI handlers. One set serves every call of a kernel; its attributes say which.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jra {

// With the type of any state that XLA keeps for it. Registering that fills in its id.
struct Handlers {
  const char* name;
  XLA_FFI_Handler_Bundle stages;
  xla::ffi::TypeId* state_id = nullptr;
  const xla::ffi::TypeInfo* state_info = nullptr;
};

template <typename State>
inline constexpr auto kStateInfo = xla::ffi::MakeTypeInfo<State>();

std::vector<Handlers> CallHandlers();
std::vector<Handlers> RunHandlers();

// A program that is loaded rather than lowered calls this, if the runtime has never been started.
void OnFirstLoad(std::function<void()> start);

template <typename Body>
xla::ffi::Error Guarded(Body body) {
  try {
    body();
    return xla::ffi::Error::Success();
  } catch (const std::exception& error) {
    return {xla::ffi::ErrorCode::kFailedPrecondition, std::string("jax_rocm_ar: ") + error.what()};
  }
}

}  // namespace jra
