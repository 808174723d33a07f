#include "kernels/collectives/one_shot_all_reduce.h"

namespace jra {

PushingCode OneShotAllReduceCode() { return MakePushingCode<OneShotAllReduce>(); }

}  // namespace jra
