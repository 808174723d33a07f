// One device's part in one of our FFI calls.
#pragma once

#include <span>

#include "ffi/attributes.h"
#include "kernels/arguments.h"
#include "runtime/runtime.h"
#include "xla/ffi/api/ffi.h"

namespace jra {

// Changes whenever the attributes' meaning does, so that an old compiled program is refused.
inline constexpr int64_t kCallFormat = 2;

enum class Family : int64_t { kCollective, kSymmetric, kOptimizer };

// How every plan begins. The rest belongs to the family.
struct PlanHead {
  int64_t format;
  int64_t signature;
  Family family;
};

struct PlannedReduction {
  int64_t combiner;
  Ordering ordering;

  Reduction Read() const { return {static_cast<Combiner>(combiner), ordering}; }
};

// All that follows throws std::runtime_error.
const PlanHead& ReadPlanHead(const Attributes& attributes);

class Site {
 public:
  Site(int32_t ordinal, const Attributes& attributes);

  const Attributes& attributes() const { return attributes_; }
  Family family() const { return head_.family; }
  Device& device() const { return device_; }
  const Group& group() const { return group_; }
  int64_t own_id() const { return Runtime::Instance().IdOf(group_.slot); }

  // What follows the head.
  std::span<const int64_t> plan() const {
    return {reinterpret_cast<const int64_t*>(&head_ + 1), attributes_.plan.end()};
  }

  // Its beginning, as a struct of int64_t.
  template <typename Plan>
  const Plan& PlanAs() const {
    if (plan().size_bytes() < sizeof(Plan)) throw std::runtime_error("Malformed call: its plan");
    return *reinterpret_cast<const Plan*>(plan().data());
  }

 private:
  const Attributes& attributes_;
  const PlanHead& head_;
  Device& device_;
  Group group_;
};

// What changes from one execution to the next.
struct Execution {
  platform::Stream stream;
  const xla::ffi::RemainingArgs& operands;
  const xla::ffi::RemainingRets& results;

  std::span<std::byte> Operand(size_t index) const;
  std::span<std::byte> Result(size_t index) const;
};

// Each family has a file of its own.
void ExecuteCollective(const Site& site, const Execution& execution);
void ExecuteSymmetric(const Site& site, const Execution& execution);
void ExecuteOptimizer(const Site& site, const Execution& execution);

// The other families' kernels all wait for the same call on their peers.
Awaits AwaitedBySymmetric(const Site& site);

}  // namespace jra
