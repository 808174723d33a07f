#include "ffi/handlers.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "ffi/first_run.h"
#include "runtime/launch.h"
#include "runtime/runtime.h"
#include "xla/ffi/api/ffi.h"

namespace jra {
namespace {

namespace ffi = xla::ffi;
using Integers = ffi::Span<const int64_t>;

// The "plan" attribute. It is one array because XLA decodes each attribute in every call.
struct Plan {
  int64_t format;
  int64_t signature;
  int64_t bulk;
  int64_t max_blocks;
  int64_t min_block_words;
  int64_t input_run_bytes;
  int64_t output_run_bytes;
  int64_t poison;
  int64_t combiner;
  int64_t flip;
  int64_t flip_if_negative;
  int64_t infinity;
  int64_t hidden;  // This and the rest are 0, except in a call with a norm.
  int64_t element;
  int64_t weight_element;
  int64_t normed_element;
  int64_t epsilon_bits;
};

struct Attributes {
  std::string_view choice;  // the algorithm and its reason, for `explain`
  std::string_view description;
  Integers groups;  // each group's size, then its devices' ids
  std::string_view kernel;
  Integers pairs;       // of a permute: source and target ids
  Integers partitions;  // of an exported program: each partition's device id
  Integers plan;
};

auto& first_runs = *new FirstRuns;
auto& on_first_load = *new std::function<void()>;

std::span<const int64_t> AsSpan(Integers integers) { return {integers.begin(), integers.size()}; }

const Plan& ReadPlan(Integers plan) {
  if (plan.size() * sizeof(int64_t) != sizeof(Plan) || plan[0] != kCallFormat) {
    throw std::runtime_error(
        "This program was compiled with another version of jax_rocm_ar. Compile or export it "
        "again.");
  }
  return *reinterpret_cast<const Plan*>(plan.begin());
}

template <typename Body>
ffi::Error Guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return {ffi::ErrorCode::kFailedPrecondition, std::string("jax_rocm_ar: ") + error.what()};
  }
}

std::span<std::byte> BytesOf(const ffi::AnyBuffer& buffer) {
  return {static_cast<std::byte*>(buffer.untyped_data()), buffer.size_bytes()};
}

std::span<std::byte> Operand(const ffi::RemainingArgs& operands, size_t index) {
  const auto buffer = operands.get<ffi::AnyBuffer>(index);
  if (!buffer.has_value()) throw std::runtime_error("Malformed call: an operand is missing");
  return BytesOf(*buffer);
}

std::span<std::byte> Result(const ffi::RemainingRets& results, size_t index) {
  auto buffer = results.get<ffi::AnyBuffer>(index);
  if (!buffer.has_value()) throw std::runtime_error("Malformed call: a result is missing");
  return BytesOf(**buffer);
}

// One device's part in one call.
class Site {
 public:
  Site(int32_t ordinal, const Attributes& attributes)
      : attributes_(attributes),
        plan_(ReadPlan(attributes.plan)),
        device_(runtime_.DeviceFor(ordinal)),
        group_(runtime_.GroupOf(device_, AsSpan(attributes.groups))) {
    group_.signature = plan_.signature;
  }

  Device& device() { return device_; }
  void ThrowIfFaulted() const { runtime_.ThrowIfReported(device_); }

  // The peers have launched their parts, which must not meet a second try at this one.
  void Launch(platform::Stream stream, const ffi::RemainingArgs& operands,
              const ffi::RemainingRets& results) {
    try {
      LaunchOrThrow(stream, operands, results);
    } catch (const std::runtime_error&) {
      device_.Report({.kind = static_cast<uint8_t>(FaultKind::kNotLaunched),
                      .peer_slot = group_.slot,
                      .peer_rank = group_.rank,
                      .reporter_rank = group_.rank,
                      .reporter_slot = group_.slot,
                      .signature = group_.signature});
      throw;
    }
  }

  void MeetInFirstRun(FirstRuns::Point point, ffi::RunId run) const {
    uint32_t threads = 1, lowest_slot = group_.slot;
    for (const uint32_t slot : std::span(group_.slots, group_.size - 1)) {
      threads += runtime_.IsLocal(slot);
      lowest_slot = std::min(lowest_slot, slot);
    }
    if (threads > 1) first_runs.Meet(group_.signature, lowest_slot, point, run.run_id, threads);
  }

 private:
  void LaunchOrThrow(platform::Stream stream, const ffi::RemainingArgs& operands,
                     const ffi::RemainingRets& results) {
    if (attributes_.partitions.size() > 0) {
      CheckPlacement(stream, Operand(operands, plan_.hidden ? 3 : 1));
    }
    const Call call = {.kernel = FindKernel(attributes_.kernel),
                       .bulk = plan_.bulk != 0,
                       .max_blocks = static_cast<uint32_t>(plan_.max_blocks),
                       .min_block_words = static_cast<uint32_t>(plan_.min_block_words),
                       .reduction = {static_cast<Combiner>(plan_.combiner),
                                     {static_cast<uint64_t>(plan_.flip),
                                      static_cast<uint64_t>(plan_.flip_if_negative),
                                      static_cast<uint64_t>(plan_.infinity)}},
                       .poison = static_cast<uint64_t>(plan_.poison),
                       .route = FindRoute()};
    if (plan_.hidden) return LaunchNorm(device_, stream, group_, call, Norm(operands, results));
    LaunchCollective(device_, stream, group_, call,
                     {Operand(operands, 0), static_cast<size_t>(plan_.input_run_bytes)},
                     {Result(results, 0), static_cast<size_t>(plan_.output_run_bytes)});
  }

  int64_t OwnId() const { return runtime_.IdOf(device_.slot()); }

  uint32_t PeerWith(int64_t id) const {
    for (uint32_t peer = 0; peer + 1 < group_.size; ++peer) {
      if (runtime_.IdOf(group_.slots[peer]) == id) return peer;
    }
    return kNoPeer;
  }

  Route FindRoute() const {
    Route route;
    for (size_t i = 0; i + 1 < attributes_.pairs.size(); i += 2) {
      const int64_t source = attributes_.pairs[i], target = attributes_.pairs[i + 1];
      if (source == OwnId()) route.target = PeerWith(target);
      if (target == OwnId()) route.source = PeerWith(source);
      route.keeps_own |= source == OwnId() && target == OwnId();
    }
    return route;
  }

  NormCall Norm(const ffi::RemainingArgs& operands, const ffi::RemainingRets& results) const {
    const auto normed_element = static_cast<Element>(plan_.normed_element);
    return {
        .hidden = static_cast<uint32_t>(plan_.hidden),
        .element = static_cast<Element>(plan_.element),
        .weight_element = static_cast<Element>(plan_.weight_element),
        .normed_element = normed_element,
        .epsilon = std::bit_cast<float>(static_cast<uint32_t>(plan_.epsilon_bits)),
        .input = Operand(operands, 0),
        .residual = Operand(operands, 1),
        .weight = Operand(operands, 2),
        .normed = Result(results, 0),
        .new_residual = Result(results, 1),
        .scales = ElementBytes(normed_element) == 1 ? Result(results, 2) : std::span<std::byte>()};
  }

  void CheckPlacement(platform::Stream stream, std::span<std::byte> partition) const {
    if (partition.size() != sizeof(uint32_t)) throw std::runtime_error("Malformed partition id");
    const auto ids = AsSpan(attributes_.partitions);
    const PlacementArguments arguments = {
        group_, reinterpret_cast<const uint32_t*>(partition.data()),
        static_cast<uint32_t>(std::ranges::find(ids, OwnId()) - ids.begin())};
    platform::Launch(device_.hardware(), stream, CheckPlacementEntry(), 1, 1, &arguments);
  }

  Runtime& runtime_ = Runtime::Instance();
  const Attributes& attributes_;
  const Plan& plan_;
  Device& device_;
  Group group_;
};

// Runs once for each call site, also in programs that come from a cache or a file.
ffi::Error Instantiate(Attributes attributes) {
  return Guarded([&] {
    const uint32_t signature = ReadPlan(attributes.plan).signature;
    Runtime& runtime = Runtime::Instance();
    runtime.reporter().NameCall(signature, attributes.description);
    if (platform::kIsGpu) first_runs.Expect(signature);
    if (!runtime.has_started() && on_first_load) on_first_load();
  });
}

// Runs before every execution, even one that only replays a graph.
ffi::Error Initialize(int32_t ordinal, ffi::RunId run, Attributes attributes) {
  return Guarded([&] {
    const Site site(ordinal, attributes);
    site.ThrowIfFaulted();
    site.MeetInFirstRun(FirstRuns::Point::kBeforeProgram, run);
  });
}

ffi::Error ExecuteOnStream(platform::Stream stream, int32_t ordinal, ffi::RunId run,
                           ffi::RemainingArgs operands, ffi::RemainingRets results,
                           Attributes attributes) {
  return Guarded([&] {
    Site site(ordinal, attributes);
    site.Launch(stream, operands, results);
    site.MeetInFirstRun(FirstRuns::Point::kAfterLaunch, run);
  });
}

ffi::Error ExecuteBlocking(int32_t ordinal, ffi::RemainingArgs operands, ffi::RemainingRets results,
                           Attributes attributes) {
  return Guarded([&] {
    if (operands.empty() || !operands.get<ffi::Token>(operands.size() - 1).has_value()) {
      throw std::runtime_error(
          "This call has no token to order it, so our compiler pass has not run. Do not disable or "
          "clear it, and import jax_rocm_ar before compiling.");
    }
    Site site(ordinal, attributes);
    const std::scoped_lock lock(site.device().turn());
    site.ThrowIfFaulted();
    site.Launch(nullptr, operands, results);
    platform::Synchronize(site.device().hardware(), nullptr);
    site.ThrowIfFaulted();
  });
}

}  // namespace
}  // namespace jra

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jra::Attributes,
                                      xla::ffi::StructMember<std::string_view>("choice"),
                                      xla::ffi::StructMember<std::string_view>("description"),
                                      xla::ffi::StructMember<jra::Integers>("groups"),
                                      xla::ffi::StructMember<std::string_view>("kernel"),
                                      xla::ffi::StructMember<jra::Integers>("pairs"),
                                      xla::ffi::StructMember<jra::Integers>("partitions"),
                                      xla::ffi::StructMember<jra::Integers>("plan"));

namespace jra {
namespace {

constexpr auto kStaysInGraphs = ffi::Traits::kCmdBufferCompatible;

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate, ffi::Ffi::BindInstantiate().Attrs<Attributes>());

XLA_FFI_DEFINE_HANDLER(
    kInitialize, Initialize,
    ffi::Ffi::BindInitialize().Ctx<ffi::DeviceOrdinal>().Ctx<ffi::RunId>().Attrs<Attributes>());

XLA_FFI_DEFINE_HANDLER(kExecuteOnStream, ExecuteOnStream,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<platform::Stream>>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Ctx<ffi::RunId>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs<Attributes>(),
                       {kStaysInGraphs});

XLA_FFI_DEFINE_HANDLER(
    kExecuteBlocking, ExecuteBlocking,
    ffi::Ffi::Bind().Ctx<ffi::DeviceOrdinal>().RemainingArgs().RemainingRets().Attrs<Attributes>());

ffi::Error Gate(ffi::RemainingArgs, ffi::RemainingRets) { return ffi::Error::Success(); }
XLA_FFI_DEFINE_HANDLER(kGate, Gate, ffi::Ffi::Bind().RemainingArgs().RemainingRets());

}  // namespace

XLA_FFI_Handler_Bundle StreamHandlers() {
  return {kInstantiate, nullptr, kInitialize, kExecuteOnStream};
}

XLA_FFI_Handler_Bundle BlockingHandlers() {
  return {kInstantiate, nullptr, nullptr, kExecuteBlocking};
}

XLA_FFI_Handler* GateHandler() { return kGate; }

void OnFirstLoad(std::function<void()> start) { on_first_load = std::move(start); }

}  // namespace jra
