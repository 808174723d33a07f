// The two-shot all-reduce in pulled rounds, where a rank writes its sums once and not to each peer.
#include "kernels/two_shot_all_reduce.h"
#include "protocol/pulled.h"

namespace jra {

Kernel PulledAllReduceKernel() {
  const Variants bulk = MakeVariants<TwoShotAllReduce, Pulled, Collective>();
  // It has no form in packets.
  return {"pulled_all_reduce", TwoShotAllReduce::kInput, TwoShotAllReduce::kOutput, bulk, bulk};
}

}  // namespace jra
