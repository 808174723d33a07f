#include "kernels/collectives/two_shot_all_reduce.h"

#include "protocol/pull.h"

namespace jra {

PushingCode TwoShotAllReduceCode() { return MakePushingCode<TwoShotAllReduce>(); }

// In rounds that pull, a rank writes its sums once and not to each peer.
Code PullAllReduceCode() { return MakeCode<TwoShotAllReduce, Pull>(); }

}  // namespace jra
