// One-thread kernels that test the set-up.
#include "kernels/registry.h"
#include "protocol/channels.h"

namespace jra {

struct Greet {
  using Arguments = GreetArguments;
  static JRA_DEVICE void Run(const Arguments& arguments) {
    platform::StoreFlag(arguments.address, arguments.greeting);
  }
};

struct CheckPlacement {
  using Arguments = PlacementArguments;
  static JRA_DEVICE void Run(const Arguments& arguments) {
    if (platform::LoadFlag(arguments.partition) != arguments.expected) {
      Abort(arguments.group, static_cast<uint32_t>(FaultKind::kMisplaced), kNoPeer);
    }
  }
};

const void* GreetEntry() { return platform::Entry<Greet>(); }
const void* CheckPlacementEntry() { return platform::Entry<CheckPlacement>(); }

}  // namespace jra
