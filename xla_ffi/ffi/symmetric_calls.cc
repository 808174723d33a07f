// The calls on a symmetric buffer. jax_rocm_ar/_src/symmetric/primitive.py writes their plans.
#include "ffi/site.h"
#include "runtime/launch_symmetric.h"

namespace jra {
namespace {

struct Plan {
  int64_t bytes;  // that one rank moves or gives
  int64_t fingerprint;
  int64_t buffer_bytes;
  int64_t row_bytes;
  int64_t signals;
  int64_t max_blocks;
  int64_t poison;
  int64_t has_peer;
  int64_t signalling;
  int64_t until;
  int64_t offset;
  int64_t output_run_bytes;
  int64_t is_whole_group;
  PlannedReduction reduction;
};

// The first operand and the first result are the token that keeps the calls in order.
enum Operands { kTicket = 1, kPeer, kRow, kSignal, kValue, kArray };
constexpr size_t kResult = 1;

const std::byte* Sized(std::span<std::byte> buffer, size_t bytes) {
  Require(buffer.size() == bytes, "an operand or result has the wrong size");
  return buffer.data();
}

TransferArguments Transfer(const Site& site, const Plan& plan, const Registered& buffer,
                           const Execution& execution, std::span<std::byte> array) {
  const auto scalar = [&](size_t index) {
    return Sized(execution.Operand(index), sizeof(int32_t));
  };
  Sized(array, plan.bytes);
  return {.group = site.group(),
          .buffer = buffer,
          .peer = plan.has_peer ? scalar(kPeer) : nullptr,
          .row = scalar(kRow),
          .signal = scalar(kSignal),
          .value = scalar(kValue),
          .array = array.data(),
          .bytes = static_cast<uint32_t>(plan.bytes),
          .row_bytes = static_cast<uint32_t>(plan.row_bytes),
          .last_row = static_cast<uint32_t>((plan.buffer_bytes - plan.bytes) / plan.row_bytes),
          .signals = static_cast<uint32_t>(plan.signals),
          .signalling = static_cast<Signalling>(plan.signalling),
          .until = static_cast<Until>(plan.until),
          .poison = static_cast<uint64_t>(plan.poison)};
}

}  // namespace

Awaits AwaitedBySymmetric(const Site& site) {
  if (static_cast<Signalling>(site.PlanAs<Plan>().signalling) == Signalling::kAwait) {
    return Awaits::kSignal;
  }
  const std::string_view kernel = site.attributes().kernel;
  const bool is_one_sided = kernel == "put" || kernel == "get" || kernel == "table";
  return is_one_sided ? Awaits::kNothing : Awaits::kSameCall;
}

void ExecuteSymmetric(const Site& site, const Execution& execution) {
  const Plan& plan = site.PlanAs<Plan>();
  Require(plan.row_bytes > 0 && plan.bytes >= 0 && plan.offset >= 0 &&
              plan.offset + plan.bytes <= plan.buffer_bytes,
          "its rows lie outside the buffer");
  const Registered buffer = RegisteredFor(
      site.group(), Sized(execution.Operand(kTicket), sizeof(Ticket)), plan.fingerprint);
  const std::string_view kernel = site.attributes().kernel;
  const Device& device = site.device();
  const std::span<std::byte> none;

  if (kernel == "put") {
    const auto array = plan.bytes ? execution.Operand(kArray) : none;
    LaunchPut(device, execution.stream, Transfer(site, plan, buffer, execution, array),
              plan.max_blocks);
  } else if (kernel == "get") {
    const auto array = plan.bytes ? execution.Result(kResult) : none;
    LaunchGet(device, execution.stream, Transfer(site, plan, buffer, execution, array),
              plan.max_blocks);
  } else if (kernel == "barrier") {
    LaunchControl(device, execution.stream, {site.group(), buffer});
  } else if (kernel == "table") {
    const auto table = execution.Result(kResult);
    Sized(table, sizeof(Table));
    LaunchControl(device, execution.stream,
                  {site.group(), buffer, static_cast<uint32_t>(plan.buffer_bytes),
                   static_cast<uint32_t>(plan.signals), reinterpret_cast<Table*>(table.data())});
  } else {
    LaunchPull(device, execution.stream, site.group(),
               {.algorithm = kernel,
                .buffer = buffer,
                .offset = static_cast<uint32_t>(plan.offset),
                .bytes = static_cast<uint32_t>(plan.bytes),
                .output = {execution.Result(kResult), static_cast<size_t>(plan.output_run_bytes)},
                .max_blocks = static_cast<uint32_t>(plan.max_blocks),
                .is_whole_group = plan.is_whole_group != 0,
                .reduction = plan.reduction.Read(),
                .poison = static_cast<uint64_t>(plan.poison)});
  }
}

}  // namespace jra
