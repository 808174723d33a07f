// One line of llvm-objdump's output, taken apart.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace interpreter {

struct Operand {
  enum Kind { kScalar, kVector, kInteger, kReal, kOff };

  Kind kind;
  int first = 0;  // register
  int count = 0;
  int64_t integer = 0;
  double real = 0;
  bool negated = false;
  bool absolute = false;
  bool sign_extended = false;
};

inline constexpr Operand kVcc = {Operand::kScalar, 106, 2};
inline constexpr Operand kExec = {Operand::kScalar, 126, 2};

struct Instruction {
  explicit Instruction(const std::string& text);

  // Decoders take the modifiers that they understand. One that is left over is an error.
  std::optional<std::string> Take(const std::string& modifier);
  int64_t TakeNumber(const std::string& modifier, int64_t otherwise = 0);
  // A list such as op_sel:[0,1], with a bit for each entry.
  uint32_t TakeBits(const std::string& modifier, uint32_t otherwise = 0);

  std::string opcode;  // without the suffix that names its encoding
  std::vector<Operand> operands;
  std::map<std::string, std::string> modifiers;
};

}  // namespace interpreter
