// The attributes of our FFI calls. jax_rocm_ar/_src/calls.py writes them.
#pragma once

#include <optional>
#include <string_view>

#include "xla/ffi/api/ffi.h"

namespace jra {

using Integers = xla::ffi::Span<const int64_t>;

// In the order of their names, as XLA passes them.
struct Attributes {
  std::string_view choice;  // the algorithm and its reason, for `explain`
  std::string_view description;
  Integers groups;  // each group's size, then its devices' ids
  std::string_view kernel;
  Integers pairs;       // of a permute: source and target ids
  Integers partitions;  // of an exported program: each partition's device id
  Integers plan;        // one array, because each attribute is decoded in every call
};

}  // namespace jra

// By position: XLA's decoder for structs would search for every name, twice in each call.
template <>
struct xla::ffi::AttrDecoding<jra::Attributes> {
  using Type = jra::Attributes;

  static std::optional<Type> Decode(XLA_FFI_AttrType, void* all, DiagnosticEngine& diagnostic) {
    const auto& given = *static_cast<const XLA_FFI_Attrs*>(all);
    int64_t index = 0;
    const auto next = [&]<typename T>(T& member) {
      if (index == given.size) return false;
      const auto value =
          AttrDecoding<T>::Decode(given.types[index], given.attrs[index], diagnostic);
      if (value) member = *value;
      ++index;
      return value.has_value();
    };
    Type read;
    if (next(read.choice) && next(read.description) && next(read.groups) && next(read.kernel) &&
        next(read.pairs) && next(read.partitions) && next(read.plan) && index == given.size) {
      return read;
    }
    return diagnostic.Emit("These are not the attributes of a call of jax_rocm_ar");
  }
};
