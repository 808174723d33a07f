#include "kernels/two_shot_all_reduce.h"

namespace jra {

Kernel TwoShotAllReduceKernel() { return MakeKernel<TwoShotAllReduce>("two_shot_all_reduce"); }

}  // namespace jra
