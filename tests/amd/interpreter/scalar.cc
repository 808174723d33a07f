// Scalar arithmetic and control flow.
#include <algorithm>
#include <bit>
#include <compare>

#include "interpreter/wave.h"

namespace interpreter {
namespace {

// The operands come zero-extended, or sign-extended for a signed opcode.
using ScalarFunction = uint64_t (*)(int64_t a, int64_t b, bool& scc);

uint64_t Nonzero(uint64_t result, bool& scc) { return scc = result != 0, result; }
uint64_t Nonzero32(uint32_t result, bool& scc) { return Nonzero(result, scc); }
uint64_t Carry(uint64_t result, bool& scc) { return scc = result >> 32 != 0, result; }
uint64_t Overflow(int64_t result, bool& scc) { return scc = result != int32_t(result), result; }

uint64_t Field(int64_t bits, int64_t place) {
  return bits >> (place & 31) & ((uint64_t{1} << std::min<int64_t>(place >> 16 & 127, 32)) - 1);
}

uint64_t Reversed(uint32_t bits) {
  uint32_t result = 0;
  for (int i = 0; i < 32; ++i) result |= (bits >> i & 1) << (31 - i);
  return result;
}

#define SCALAR(expression) [](int64_t a, int64_t b, bool& scc) -> uint64_t { return expression; }

// These come for 32 and 64 bits, and as s_<name>_saveexec_b64.
const std::map<std::string, ScalarFunction> kBitwise = {
    {"and", SCALAR(a & b)},    {"or", SCALAR(a | b)},      {"xor", SCALAR(a ^ b)},
    {"andn2", SCALAR(a & ~b)}, {"orn2", SCALAR(a | ~b)},   {"nand", SCALAR(~(a & b))},
    {"nor", SCALAR(~(a | b))}, {"xnor", SCALAR(~(a ^ b))}, {"not", SCALAR(~a)}};

const std::map<std::string, ScalarFunction> kArithmetic = {
    {"s_mov_b32", SCALAR(a)},
    {"s_mov_b64", SCALAR(a)},
    {"s_movk_i32", SCALAR(int16_t(a))},
    {"s_cselect_b32", SCALAR(scc ? a : b)},
    {"s_cselect_b64", SCALAR(scc ? a : b)},
    {"s_add_u32", SCALAR(Carry(a + b, scc))},
    {"s_addc_u32", SCALAR(Carry(a + b + scc, scc))},
    {"s_sub_u32", SCALAR(Carry(a - b, scc))},
    {"s_subb_u32", SCALAR(Carry(a - b - scc, scc))},
    {"s_add_i32", SCALAR(Overflow(a + b, scc))},
    {"s_sub_i32", SCALAR(Overflow(a - b, scc))},
    {"s_mul_i32", SCALAR(a * b)},
    {"s_mul_hi_i32", SCALAR(a * b >> 32)},
    {"s_mul_hi_u32", SCALAR(uint64_t(a) * b >> 32)},
    {"s_min_u32", SCALAR((scc = a < b) ? a : b)},
    {"s_min_i32", SCALAR((scc = a < b) ? a : b)},
    {"s_max_u32", SCALAR((scc = a > b) ? a : b)},
    {"s_max_i32", SCALAR((scc = a > b) ? a : b)},
    {"s_lshl_b32", SCALAR(Nonzero32(a << (b & 31), scc))},
    {"s_lshr_b32", SCALAR(Nonzero32(a >> (b & 31), scc))},
    {"s_ashr_i32", SCALAR(Nonzero32(a >> (b & 31), scc))},
    {"s_lshl_b64", SCALAR(Nonzero(a << (b & 63), scc))},
    {"s_lshr_b64", SCALAR(Nonzero(uint64_t(a) >> (b & 63), scc))},
    {"s_lshl1_add_u32", SCALAR(Carry((a << 1) + b, scc))},
    {"s_lshl2_add_u32", SCALAR(Carry((a << 2) + b, scc))},
    {"s_lshl3_add_u32", SCALAR(Carry((a << 3) + b, scc))},
    {"s_lshl4_add_u32", SCALAR(Carry((a << 4) + b, scc))},
    {"s_bfe_u32", SCALAR(Nonzero32(Field(a, b), scc))},
    {"s_ff1_i32_b64", SCALAR(a ? std::countr_zero(uint64_t(a)) : -1)},
    {"s_brev_b32", SCALAR(Reversed(a))},
    {"s_sext_i32_i16", SCALAR(int16_t(a))},
    {"s_pack_ll_b32_b16", SCALAR((a & 0xffff) | b << 16)},
    {"s_pack_lh_b32_b16", SCALAR((a & 0xffff) | (b & 0xffff0000))},
    {"s_pack_hh_b32_b16", SCALAR(a >> 16 | (b & 0xffff0000))}};

// Their destination is also their first source.
const std::map<std::string, ScalarFunction> kInPlace = {
    {"s_addk_i32", SCALAR(Overflow(a + int16_t(b), scc))},
    {"s_mulk_i32", SCALAR(a * int16_t(b))},
    {"s_bitset0_b32", SCALAR(a & ~(1u << (b & 31)))},
    {"s_bitset1_b32", SCALAR(a | 1u << (b & 31))}};

const std::map<std::string, ScalarFunction> kTests = {{"cmp_eq", SCALAR(a == b)},
                                                      {"cmp_lg", SCALAR(a != b)},
                                                      {"cmp_lt", SCALAR(a < b)},
                                                      {"cmp_le", SCALAR(a <= b)},
                                                      {"cmp_gt", SCALAR(a > b)},
                                                      {"cmp_ge", SCALAR(a >= b)},
                                                      {"bitcmp0", SCALAR(~a >> (b & 31) & 1)},
                                                      {"bitcmp1", SCALAR(a >> (b & 31) & 1)}};

const std::map<std::string, bool (*)(const Wave&)> kBranches = {
    {"s_branch", [](const Wave&) { return true; }},
    {"s_cbranch_scc0", [](const Wave& wave) { return !wave.scc; }},
    {"s_cbranch_scc1", [](const Wave& wave) { return wave.scc; }},
    {"s_cbranch_vccz", [](const Wave& wave) { return wave.ReadScalar(kVcc, {64}) == 0; }},
    {"s_cbranch_vccnz", [](const Wave& wave) { return wave.ReadScalar(kVcc, {64}) != 0; }},
    {"s_cbranch_execz", [](const Wave& wave) { return wave.exec() == 0; }},
    {"s_cbranch_execnz", [](const Wave& wave) { return wave.exec() != 0; }}};

uint64_t Evaluate(Wave& wave, ScalarFunction function, Type type, Operand a, Operand b) {
  const auto read = [&](const Operand& operand) -> int64_t {
    const uint64_t bits = wave.ReadScalar(operand, type);
    return type.is_signed && type.bits == 32 ? int32_t(bits) : bits;
  };
  return function(read(a), read(b), wave.scc);
}

Action DecodeControl(const Instruction& instruction) {
  const std::string& opcode = instruction.opcode;
  if (opcode == "s_nop" || opcode == "s_sleep") return [](Wave&) {};
  if (opcode == "s_barrier") return [](Wave& wave) { wave.event = Wave::kAtBarrier; };
  if (opcode == "s_endpgm") return [](Wave& wave) { wave.event = Wave::kEnded; };
  if (!kBranches.contains(opcode)) return {};
  const int distance = 4 * int16_t(instruction.operands.at(0).integer);
  return [=, taken = kBranches.at(opcode)](Wave& wave) { wave.pc += taken(wave) ? distance : 0; };
}

}  // namespace

Action DecodeScalar(Instruction& instruction) {
  if (Action control = DecodeControl(instruction)) return control;
  const std::string& opcode = instruction.opcode;
  const auto& operands = instruction.operands;
  if (!opcode.starts_with("s_") || opcode.size() < 7 || operands.size() < 2) return {};
  std::string stem = opcode.substr(2, opcode.size() - 6);
  const Type type = {opcode.ends_with("64") ? 64 : 32, false, opcode.ends_with("_i32")};
  const Operand first = operands[0], second = operands[1];
  Operand last = operands.back();

  if (kArithmetic.contains(opcode) || kInPlace.contains(opcode)) {
    const bool in_place = kInPlace.contains(opcode);
    return [=, function = (in_place ? kInPlace : kArithmetic).at(opcode)](Wave& wave) {
      wave.WriteScalar(first, Evaluate(wave, function, type, in_place ? first : second, last));
    };
  }
  if (stem.starts_with("cmpk_")) {
    stem.erase(3, 1);
    last.integer = type.is_signed ? int16_t(last.integer) : uint16_t(last.integer);
  }
  if (kTests.contains(stem) && !opcode.ends_with("_b64")) {
    return [=, test = kTests.at(stem)](Wave& wave) {
      wave.scc = Evaluate(wave, test, type, first, last);
    };
  }
  if (kBitwise.contains(stem)) {
    return [=, function = kBitwise.at(stem)](Wave& wave) {
      wave.WriteScalar(first, Evaluate(wave, function, type, second, last));
      wave.scc = wave.ReadScalar(first, type) != 0;
    };
  }
  const std::string logic = stem.substr(0, stem.find("_saveexec"));
  if (!kBitwise.contains(logic)) return {};
  return [=, function = kBitwise.at(logic)](Wave& wave) {
    const uint64_t mask = Evaluate(wave, function, type, second, kExec);
    wave.WriteScalar(first, wave.exec());
    wave.WriteScalar(kExec, mask);
    wave.scc = mask != 0;
  };
}

}  // namespace interpreter
