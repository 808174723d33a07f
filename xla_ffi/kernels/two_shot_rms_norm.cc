#include "kernels/rms_norm.h"
#include "kernels/two_shot_all_reduce.h"

namespace jra {

Kernel TwoShotRmsNormKernel() {
  return MakeKernel<TwoShotAllReduce, WithRmsNorm>("two_shot_rms_norm");
}

}  // namespace jra
