// What each vector opcode computes in one lane.
#pragma once

#include "interpreter/wave.h"

namespace interpreter {

// A Type of one bit is a lane's bit in a scalar mask.
struct LaneOperation {
  std::vector<Type> sources;
  int result_bits;  // 0 for a comparison
  bool sets_mask;   // with a comparison or a carry
  void (*apply)(const Lanes* sources, Lanes& results, uint64_t& mask);
};

// By opcode, without its "v_".
const std::map<std::string, LaneOperation>& LaneOperations();

}  // namespace interpreter
