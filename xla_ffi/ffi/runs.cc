#include "ffi/runs.h"

#include <optional>

#include "ffi/attributes.h"
#include "runtime/runtime.h"

namespace jra {
namespace {

namespace ffi = xla::ffi;

struct RunState {
  static inline ffi::TypeId id = {};
  std::optional<Rendezvous::Run> run;
};

// The first stage of a run, so that peers hear of its end even if a later one fails. If the runtime
// is stopped or the devices are others, the program's calls say so.
ffi::ErrorOr<std::unique_ptr<RunState>> Begin(int32_t ordinal, Integers ids) {
  auto state = std::make_unique<RunState>();
  Runtime& runtime = Runtime::Instance();
  if (const Device* device = runtime.FindDevice(ordinal)) {
    if (const SlotSet peers = runtime.LocalPeers(*device, {ids.begin(), ids.end()})) {
      state->run.emplace(runtime.rendezvous(), *device, peers);
    }
  }
  return state;
}

ffi::Error Start(platform::Stream stream, RunState* state, ffi::RemainingRets, ffi::Dictionary) {
  if (state->run) state->run->Start(stream);
  return ffi::Error::Success();
}

template <void (Rendezvous::*kMeet)(const Device&)>
ffi::Error Meet(int32_t ordinal, ffi::RemainingArgs, ffi::RemainingRets) {
  return Guarded([&] {
    Runtime& runtime = Runtime::Instance();
    if (const Device* device = runtime.FindDevice(ordinal)) (runtime.rendezvous().*kMeet)(*device);
  });
}

auto BindMeeting() {
  return ffi::Ffi::Bind().Ctx<ffi::DeviceOrdinal>().RemainingArgs().RemainingRets();
}

XLA_FFI_DEFINE_HANDLER(kIterate, Meet<&Rendezvous::Iterate>, BindMeeting());
XLA_FFI_DEFINE_HANDLER(kEndLoop, Meet<&Rendezvous::EndLoop>, BindMeeting());

XLA_FFI_DEFINE_HANDLER(kBegin, Begin,
                       ffi::Ffi::BindPrepare().Ctx<ffi::DeviceOrdinal>().Attr<Integers>("devices"));

XLA_FFI_DEFINE_HANDLER(kStart, Start,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<platform::Stream>>()
                           .Ctx<ffi::Prepared<RunState>>()
                           .RemainingRets()
                           .Attrs());

}  // namespace

XLA_FFI_Handler_Bundle RunHandlers() { return {nullptr, kBegin, nullptr, kStart}; }

StateType RunStateType() { return StateType::Of<RunState>(); }

XLA_FFI_Handler* IterationHandler() { return kIterate; }

XLA_FFI_Handler* LoopEndHandler() { return kEndLoop; }

}  // namespace jra
