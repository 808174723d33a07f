#include "kernels/collectives/one_shot_all_reduce.h"
#include "kernels/rms_norm/rms_norm.h"

namespace jra {

PushingCode OneShotNormCode() { return MakePushingCode<OneShotAllReduce, WithRmsNorm>(); }

}  // namespace jra
