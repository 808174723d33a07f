#include "kernels/collectives/two_shot_all_reduce.h"

namespace jra {

PushingCode TwoShotAllReduceCode() { return MakePushingCode<TwoShotAllReduce>(); }

}  // namespace jra
