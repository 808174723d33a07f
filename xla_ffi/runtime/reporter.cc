#include "runtime/reporter.h"

#include <sstream>

namespace jra {

void Reporter::NameDevices(std::vector<std::string> names_by_slot) {
  const std::scoped_lock lock(mutex_);
  devices_ = std::move(names_by_slot);
}

void Reporter::NameCall(uint32_t signature, std::string_view description) {
  const std::scoped_lock lock(mutex_);
  calls_[signature] = description;
}

std::string Reporter::Explain(Fault fault, uint32_t peer_signature, double timeout_seconds) const {
  const std::scoped_lock lock(mutex_);
  const auto call = [&](uint32_t signature, const char* unknown) {
    const auto found = calls_.find(signature);
    return found == calls_.end() ? unknown : found->second;
  };
  const auto rank = [&](int index, size_t slot) {
    return "rank " + std::to_string(index) + " (" + devices_.at(slot) + ")";
  };
  const std::string peer = rank(fault.peer_rank, fault.peer_slot);
  constexpr const char* kSameCalls =
      "Every rank must make the same calls, with the same options, in the same order.";

  std::ostringstream text;
  text << call(fault.signature, "A collective") << " on "
       << rank(fault.reporter_rank, fault.reporter_slot) << ' ';
  switch (static_cast<FaultKind>(fault.kind)) {
    case FaultKind::kNone:
    case FaultKind::kTimeout:
      text << "waited " << timeout_seconds << " s for " << peer << ". " << kSameCalls
           << " Raise init(timeout=...) if it was still compiling.";
      break;
    case FaultKind::kMismatch:
      text << "met " << call(peer_signature, "a different call") << " on " << peer << ". "
           << kSameCalls;
      break;
    case FaultKind::kDeparted:
      text << "waited for " << peer
           << ", whose process has exited or called shutdown(). Its own log says why.";
      break;
    case FaultKind::kInterrupted:
      text << "was waiting for " << peer << " when Ctrl-C was pressed.";
      break;
    case FaultKind::kShutdown:
      text << "was still waiting for " << peer << " at shutdown(). " << kSameCalls;
      break;
    case FaultKind::kOverlap:
      text << "ran at the same time as another on that device. Keep the calls on one stream: drop "
              "stream annotations around them, and concurrent command-buffer scheduling.";
      break;
    case FaultKind::kNotLaunched:
      text << "could not be launched; the error that its process got says why.";
      break;
    case FaultKind::kMisplaced:
      text << "was traced or exported for the same devices in another order. Do that again, with "
              "jax.set_mesh or this mesh.";
      break;
  }
  text << " Results since then are invalid; to recover, call jax_rocm_ar.shutdown() and init() in "
          "every process.";
  return text.str();
}

}  // namespace jra
