#include "kernels/one_shot_all_reduce.h"

namespace jra {

Kernel OneShotAllReduceKernel() { return MakeKernel<OneShotAllReduce>("one_shot_all_reduce"); }

}  // namespace jra
