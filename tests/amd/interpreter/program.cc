#include "interpreter/program.h"

#include <cstring>
#include <fstream>
#include <stdexcept>

namespace interpreter {
namespace {

// What the interpreter assumes of every kernel descriptor. Float mode 3 keeps denormals.
const std::map<std::string, int64_t> kAssumed = {{"private_segment_fixed_size", 0},
                                                 {"float_round_mode_32", 0},
                                                 {"float_round_mode_16_64", 0},
                                                 {"float_denorm_mode_32", 3},
                                                 {"float_denorm_mode_16_64", 3},
                                                 {"ieee_mode", 1},
                                                 {"fp16_overflow", 0},
                                                 {"tg_split", 0},
                                                 {"user_sgpr_dispatch_ptr", 0},
                                                 {"user_sgpr_queue_ptr", 0},
                                                 {"user_sgpr_dispatch_id", 0},
                                                 {"user_sgpr_flat_scratch_init", 0},
                                                 {"user_sgpr_private_segment_size", 0},
                                                 {"user_sgpr_kernarg_preload_length", 0},
                                                 {"user_sgpr_kernarg_segment_ptr", 1},
                                                 {"system_sgpr_workgroup_id_x", 1}};

constexpr uint32_t kUninitialised = 0xdeadbeef;

Action Decode(const std::string& text, bool is_gfx90a) {
  Instruction instruction(text);
  Action action = DecodeAccess(instruction, is_gfx90a);
  if (!action) action = DecodeScalar(instruction);
  if (!action) action = DecodeVector(instruction);
  return instruction.modifiers.empty() ? action : Action();
}

}  // namespace

Program::Program(const std::string& listing, bool is_gfx90a) {
  std::ifstream lines(listing);
  if (!lines) throw std::runtime_error("there is no listing " + listing);
  std::string unknown;
  for (std::string record, name; lines >> record;) {
    if (record == "property") {
      lines >> name >> properties_[name];
    } else if (record == "argument") {
      Argument& argument = arguments_.emplace_back();
      lines >> argument.kind >> argument.offset >> argument.size;
    } else {
      const uint64_t offset = std::stoull(record);
      if (!steps_.empty()) steps_.back().next = offset;
      steps_.resize(offset / 4 + 1);
      Step& step = steps_.back();
      step.next = offset + 4;
      std::getline(lines >> std::ws, step.text);
      step.action = Decode(step.text, is_gfx90a);
      if (!step.action) unknown += "\n  " + step.text;
    }
  }
  if (!unknown.empty()) throw std::runtime_error("unknown instructions in " + listing + unknown);
  for (const auto& [name, value] : kAssumed) {
    if (properties_.contains(name) && properties_[name] != value) {
      throw std::runtime_error("unexpected " + name + " in " + listing);
    }
  }
}

std::vector<std::byte> Program::PackArguments(void** values, uint32_t blocks,
                                              uint32_t threads) const {
  const std::map<std::string, uint64_t> hidden = {
      {"hidden_block_count_x", blocks}, {"hidden_block_count_y", 1}, {"hidden_block_count_z", 1},
      {"hidden_group_size_x", threads}, {"hidden_group_size_y", 1},  {"hidden_group_size_z", 1},
      {"hidden_grid_dims", 1}};
  // A scalar load may be wider than what it is for.
  std::vector<std::byte> segment(Property("kernarg_size") + 64);
  for (const auto& [kind, offset, size] : arguments_) {
    if (!kind.starts_with("hidden_")) std::memcpy(&segment[offset], *values++, size);
    if (hidden.contains(kind)) std::memcpy(&segment[offset], &hidden.at(kind), size);
  }
  return segment;
}

void Program::Start(Wave& wave, const std::byte* arguments, uint32_t block,
                    uint32_t threads) const {
  wave.sgprs.fill(kUninitialised);
  wave.vgprs.resize(Property("next_free_vgpr"));
  for (auto& vgpr : wave.vgprs) vgpr.fill(kUninitialised);
  for (int lane = 0; lane < kLanes; ++lane) wave.vgprs[0][lane] = wave.index * kLanes + lane;

  const auto scratch = properties_.find("user_sgpr_private_segment_buffer");
  const int first = scratch == properties_.end() ? 0 : 4 * scratch->second;
  wave.WriteScalar({Operand::kScalar, first, 2}, reinterpret_cast<uint64_t>(arguments));
  wave.sgprs[first + 2] = block;
  const int lanes = std::min<int>(kLanes, threads - wave.index * kLanes);
  wave.WriteScalar(kExec, ~uint64_t{0} >> (kLanes - lanes));
}

void Program::Resume(Wave& wave) const {
  for (wave.event = Wave::kNone; wave.event == Wave::kNone;) {
    const Step& step = steps_.at(wave.pc / 4);
    wave.pc = step.next;
    try {
      step.action(wave);
    } catch (const std::exception& error) {
      throw std::runtime_error("`" + step.text + "`: " + error.what());
    }
  }
}

}  // namespace interpreter
