// A kernel, ready to run. It is read from a listing that tests/amd/stand_in/build.py writes.
#pragma once

#include "interpreter/wave.h"

namespace interpreter {

class Program {
 public:
  // Decodes all of the kernel, so an unknown instruction is an error even where no test goes.
  Program(const std::string& listing, bool is_gfx90a);

  int64_t Property(const std::string& name) const { return properties_.at(name); }

  // The kernel's argument segment: what the host passed, and what the runtime adds.
  std::vector<std::byte> PackArguments(void** values, uint32_t blocks, uint32_t threads) const;

  // Sets the registers as the hardware does at a wave's start.
  void Start(Wave& wave, const std::byte* arguments, uint32_t block, uint32_t threads) const;
  // Runs the wave up to its next event.
  void Resume(Wave& wave) const;

 private:
  struct Argument {
    std::string kind;
    size_t offset;
    size_t size;
  };

  struct Step {
    std::string text;
    Action action;
    uint64_t next = 0;
  };

  std::map<std::string, int64_t> properties_;
  std::vector<Argument> arguments_;
  std::vector<Step> steps_;  // by offset / 4
};

}  // namespace interpreter
