// The calls that stand for a collective of jax.lax, and psum_rms_norm.
#include <bit>

#include "ffi/site.h"
#include "runtime/launch.h"

namespace jra {
namespace {

struct Plan {
  int64_t bulk;
  int64_t max_blocks;
  int64_t input_run_bytes;
  int64_t output_run_bytes;
  int64_t poison;
  PlannedReduction reduction;
  int64_t hidden;  // This and the rest are 0, except in a call with a norm.
  int64_t element;
  int64_t weight_element;
  int64_t normed_element;
  int64_t epsilon_bits;
};

uint32_t PeerWith(const Group& group, int64_t id) {
  for (uint32_t peer = 0; peer + 1 < group.size; ++peer) {
    if (Runtime::Instance().IdOf(group.slots[peer]) == id) return peer;
  }
  return kNoPeer;
}

Route FindRoute(const Site& site) {
  const Integers pairs = site.attributes().pairs;
  Route route;
  for (size_t i = 0; i + 1 < pairs.size(); i += 2) {
    const int64_t source = pairs[i], target = pairs[i + 1], own = site.own_id();
    if (source == own) route.target = PeerWith(site.group(), target);
    if (target == own) route.source = PeerWith(site.group(), source);
    route.keeps_own |= source == own && target == own;
  }
  return route;
}

NormCall Norm(const Plan& plan, const Execution& execution) {
  const auto normed_element = static_cast<Element>(plan.normed_element);
  return {
      .hidden = static_cast<uint32_t>(plan.hidden),
      .element = static_cast<Element>(plan.element),
      .weight_element = static_cast<Element>(plan.weight_element),
      .normed_element = normed_element,
      .epsilon = std::bit_cast<float>(static_cast<uint32_t>(plan.epsilon_bits)),
      .input = execution.Operand(0),
      .residual = execution.Operand(1),
      .weight = execution.Operand(2),
      .normed = execution.Result(0),
      .new_residual = execution.Result(1),
      .scales = ElementBytes(normed_element) == 1 ? execution.Result(2) : std::span<std::byte>()};
}

}  // namespace

void ExecuteCollective(const Site& site, const Execution& execution) {
  const Plan& plan = site.PlanAs<Plan>();
  const Call call = {.kernel = FindKernel(site.attributes().kernel),
                     .bulk = plan.bulk != 0,
                     .max_blocks = static_cast<uint32_t>(plan.max_blocks),
                     .min_block_words = 0,
                     .reduction = plan.reduction.Read(),
                     .poison = static_cast<uint64_t>(plan.poison),
                     .route = FindRoute(site)};
  if (plan.hidden) {
    return LaunchNorm(site.device(), execution.stream, site.group(), call, Norm(plan, execution));
  }
  LaunchCollective(site.device(), execution.stream, site.group(), call,
                   {execution.Operand(0), static_cast<size_t>(plan.input_run_bytes)},
                   {execution.Result(0), static_cast<size_t>(plan.output_run_bytes)});
}

}  // namespace jra
