// The passes over an optimizer's bucket. jax_rocm_ar/_src/optim/lowering.py writes their plans.
#include "ffi/site.h"
#include "runtime/launch_bucket.h"

namespace jra {
namespace {

// Where a buffer is, or the first of one for each leaf. With both, it is updated in place.
struct Position {
  int64_t operand;  // or -1
  int64_t result;   // or -1

  std::span<std::byte> In(const Execution& execution, int64_t leaf = 0) const {
    if (result < 0) return operand < 0 ? std::span<std::byte>() : execution.Operand(operand + leaf);
    const std::span<std::byte> buffer = execution.Result(result + leaf);
    if (operand >= 0 && execution.Operand(operand + leaf).data() != buffer.data()) {
      throw std::runtime_error("Malformed call: a result does not lie where its operand does");
    }
    return buffer;
  }
};

// Each leaf's size follows, and whether it is decayed.
struct Plan {
  int64_t nbytes;  // of the parameters, for `explain`
  int64_t blocks;
  int64_t gradient, gradient_wire, parameter, parameter_wire, moment;
  Position gradients, parameters, factors, ratios, sums, reduced, kept, mu, nu, master;
};

Element AsElement(int64_t number) { return static_cast<Element>(number); }

}  // namespace

void ExecuteOptimizer(const Site& site, const Execution& execution) {
  const Plan& plan = site.PlanAs<Plan>();
  BucketLaunch launch(
      site.group(),
      {AsElement(plan.gradient), AsElement(plan.gradient_wire), AsElement(plan.parameter),
       AsElement(plan.parameter_wire), AsElement(plan.moment)},
      /*scatters=*/plan.gradients.operand >= 0, /*gathers=*/plan.parameters.result >= 0);
  const auto leaves = site.plan().subspan(sizeof(Plan) / sizeof(int64_t));
  for (size_t leaf = 0; leaf < leaves.size() / 2; ++leaf) {
    launch.AddLeaf(leaves[2 * leaf], leaves[2 * leaf + 1], plan.gradients.In(execution, leaf),
                   plan.parameters.In(execution, leaf));
  }
  launch.Launch(site.device(), execution.stream, site.attributes().kernel, plan.blocks,
                {.factors = plan.factors.In(execution),
                 .ratios = plan.ratios.In(execution),
                 .sums = plan.sums.In(execution),
                 .reduced = plan.reduced.In(execution),
                 .kept = plan.kept.In(execution),
                 .mu = plan.mu.In(execution),
                 .nu = plan.nu.In(execution),
                 .master = plan.master.In(execution)});
}

}  // namespace jra
