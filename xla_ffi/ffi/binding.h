// What our handlers share in dealing with XLA.
#pragma once

#include <string>

#include "xla/ffi/api/ffi.h"

namespace jra {

// A type of state that XLA keeps for a handler. Registering it fills in its id.
struct StateType {
  xla::ffi::TypeId* id;
  const xla::ffi::TypeInfo* info;

  template <typename State>
  static StateType Of() {
    static constexpr auto info = xla::ffi::MakeTypeInfo<State>();
    return {&State::id, &info};
  }
};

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
