// Every rank sends its whole input to every peer, then reduces what it received. One hop.

#include "kernels/collective.h"

namespace jra {

struct OneShotAllReduce {
  static constexpr Split kInput = Split::kWhole;
  static constexpr Split kOutput = Split::kWhole;

  template <typename Chunk>
  static JRA_DEVICE bool Step(Chunk& chunk, const CollectiveArguments& arguments) {
    chunk.Broadcast();
    return chunk.ReduceAll(arguments.reduction);
  }
};

Kernel OneShotAllReduceKernel() { return MakeKernel<OneShotAllReduce>("one_shot_all_reduce"); }

}  // namespace jra
