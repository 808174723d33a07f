#include "kernels/collectives/two_shot_all_reduce.h"
#include "kernels/rms_norm/rms_norm.h"

namespace jra {

PushingCode TwoShotNormCode() { return MakePushingCode<TwoShotAllReduce, WithRmsNorm>(); }

}  // namespace jra
