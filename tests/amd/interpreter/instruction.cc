#include "interpreter/instruction.h"

#include <cctype>
#include <cstdio>
#include <sstream>

namespace interpreter {
namespace {

bool Unwrap(std::string& token, const std::string& opening, const std::string& closing) {
  if (!token.starts_with(opening) || !token.ends_with(closing)) return false;
  token = token.substr(opening.size(), token.size() - opening.size() - closing.size());
  return true;
}

std::optional<Operand> ParseOperand(std::string token) {
  static const std::map<std::string, Operand> named = {{"vcc", kVcc},
                                                       {"vcc_lo", {Operand::kScalar, 106, 1}},
                                                       {"vcc_hi", {Operand::kScalar, 107, 1}},
                                                       {"exec", kExec},
                                                       {"exec_lo", {Operand::kScalar, 126, 1}},
                                                       {"exec_hi", {Operand::kScalar, 127, 1}},
                                                       {"off", {Operand::kOff}}};
  if (named.contains(token)) return named.at(token);
  if (std::isdigit(token[token[0] == '-'])) {
    if (token.find('.') != token.npos) return Operand{Operand::kReal, 0, 0, 0, std::stod(token)};
    return Operand{Operand::kInteger, 0, 0, std::stoll(token, nullptr, 0)};
  }
  const auto inner = [&](bool Operand::* flag) {
    auto operand = ParseOperand(token);
    if (operand) (*operand).*flag = true;
    return operand;
  };
  if (Unwrap(token, "-", "") || Unwrap(token, "neg(", ")")) return inner(&Operand::negated);
  if (Unwrap(token, "|", "|")) return inner(&Operand::absolute);
  if (Unwrap(token, "sext(", ")")) return inner(&Operand::sign_extended);

  if (token[0] != 's' && token[0] != 'v') return std::nullopt;
  const auto kind = token[0] == 's' ? Operand::kScalar : Operand::kVector;
  int first = 0, last = 0;
  if (std::sscanf(&token[1], "[%d:%d]", &first, &last) == 2) {
    return Operand{kind, first, last - first + 1};
  }
  if (std::sscanf(&token[1], "%d", &first) == 1) return Operand{kind, first, 1};
  return std::nullopt;
}

}  // namespace

Instruction::Instruction(const std::string& text) {
  std::istringstream tokens(text);
  tokens >> opcode;
  for (const char* encoding : {"_e32", "_e64", "_sdwa", "_dpp"}) Unwrap(opcode, "", encoding);
  for (std::string token; tokens >> token;) {
    Unwrap(token, "", ",");
    if (const auto operand = ParseOperand(token)) {
      operands.push_back(*operand);
    } else {
      const size_t end = token.find_first_of(":(");
      modifiers[token.substr(0, end)] = end == token.npos ? "" : token.substr(end + 1);
    }
  }
}

std::optional<std::string> Instruction::Take(const std::string& modifier) {
  const auto node = modifiers.extract(modifier);
  return node ? std::optional(node.mapped()) : std::nullopt;
}

int64_t Instruction::TakeNumber(const std::string& modifier, int64_t otherwise) {
  const auto value = Take(modifier);
  return value ? std::stoll(*value, nullptr, 0) : otherwise;
}

uint32_t Instruction::TakeBits(const std::string& modifier, uint32_t otherwise) {
  const auto list = Take(modifier);
  if (!list) return otherwise;
  uint32_t bits = 0;
  for (size_t i = 0; 2 * i + 1 < list->size(); ++i) bits |= ((*list)[2 * i + 1] == '1') << i;
  return bits;
}

}  // namespace interpreter
