// The calls in which the threads of a process's GPUs meet. A replayed graph calls none of our
// handlers, so these stay out of graphs. jax_rocm_ar/_src/compiler/runs.py writes them.
#include <optional>

#include "ffi/attributes.h"
#include "ffi/handlers.h"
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

// The first stands first in a program. XLA executes it after it has initialised every thunk, and
// destroys its state after the run's last launch. The others stand in a loop's body and after the
// loop, since XLA replays the body as a graph even in a program's first run.
std::vector<Handlers> RunHandlers() {
  return {{"run", {nullptr, kBegin, nullptr, kStart}, &RunState::id, &kStateInfo<RunState>},
          {"iteration", {.execute = kIterate}},
          {"loop_end", {.execute = kEndLoop}}};
}

}  // namespace jra
