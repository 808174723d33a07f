// The two-shot all-reduce in rounds that pull: a rank writes its sums once and not to each peer.
#include "kernels/collectives/two_shot_all_reduce.h"
#include "protocol/pull.h"

namespace jra {

Code PullAllReduceCode() { return MakeCode<TwoShotAllReduce, Pull>(); }

}  // namespace jra
