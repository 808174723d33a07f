// Declares types whose names the catalogue shows to Python, so that they are written only once.
#pragma once

#include <cstdint>

// An enumerator with no value follows the one before.
#define JRA_NAMED_ENUM(Name, ...)             \
  enum class Name : uint32_t { __VA_ARGS__ }; \
  inline constexpr char k##Name##Names[] = #__VA_ARGS__

#define JRA_NAMED_FIELDS(Name, Type, ...) \
  struct Name {                           \
    Type __VA_ARGS__;                     \
  };                                      \
  inline constexpr char k##Name##Names[] = #__VA_ARGS__
