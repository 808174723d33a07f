// One-thread kernels that the host needs.
#include "kernels/catalogue.h"
#include "protocol/channels.h"

namespace jra {

struct WriteWord {
  using Arguments = WriteArguments;
  static JRA_DEVICE void Run(const Arguments& arguments) {
    platform::StoreFlag(arguments.address, arguments.word);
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

const void* WriteWordEntry() { return platform::Entry<WriteWord>(); }
const void* CheckPlacementEntry() { return platform::Entry<CheckPlacement>(); }

}  // namespace jra
