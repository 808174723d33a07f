#include "kernels/one_shot_all_reduce.h"
#include "kernels/rms_norm.h"

namespace jra {

Kernel OneShotRmsNormKernel() {
  return MakeKernel<OneShotAllReduce, WithRmsNorm>("one_shot_rms_norm");
}

}  // namespace jra
