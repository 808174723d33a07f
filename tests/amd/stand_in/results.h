// How HIP's calls return their results.
#pragma once

#include <hip/hip_runtime_api.h>

namespace stand_in {

template <typename T, typename Value>
hipError_t Give(T* to, Value value) {
  if (to) *to = static_cast<T>(value);
  return hipSuccess;
}

}  // namespace stand_in
