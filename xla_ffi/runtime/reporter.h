// Puts faults into words.
#pragma once

#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "protocol/fault.h"

namespace jra {

class Reporter {
 public:
  void NameDevices(std::vector<std::string> names_by_slot);
  void NameCall(uint32_t signature, std::string_view description);

  // `peer_signature` is the other call of a mismatch, or 0 if it is not known here.
  std::string Explain(Fault fault, uint32_t peer_signature, double timeout_seconds) const;
  // For a wait for a rank that had a fault. The explanation of that one follows.
  std::string ExplainConsequence(Fault fault) const;

 private:
  std::string Call(uint32_t signature, const char* unknown) const;
  std::string Rank(int index, size_t slot) const;

  mutable std::mutex mutex_;
  std::vector<std::string> devices_;
  std::unordered_map<uint32_t, std::string> calls_;
};

}  // namespace jra
