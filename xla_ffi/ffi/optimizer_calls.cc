// The passes over an optimizer's bucket. jax_rocm_ar/_src/optim/lowering.py writes their plans.
#include "ffi/site.h"
#include "runtime/launch_bucket.h"

namespace jra {
namespace {

// Each leaf's size follows, and whether it is decayed.
struct Plan {
  BucketPlan bucket;
  BucketRoles operands, results;
};

Element AsElement(int64_t number) { return static_cast<Element>(number); }

}  // namespace

void ExecuteOptimizer(const Site& site, const Execution& execution) {
  const Plan& plan = site.PlanAs<Plan>();
  // A buffer that is both an operand and a result is updated in place.
  const auto find = [&](int64_t BucketRoles::* role, int64_t leaf = 0) {
    const int64_t operand = plan.operands.*role, result = plan.results.*role;
    if (result < 0) return operand < 0 ? std::span<std::byte>() : execution.Operand(operand + leaf);
    const std::span<std::byte> buffer = execution.Result(result + leaf);
    Require(operand < 0 || execution.Operand(operand + leaf).data() == buffer.data(),
            "a result does not lie where its operand does");
    return buffer;
  };
  const BucketPlan& bucket = plan.bucket;
  BucketLaunch launch(
      site.group(),
      {AsElement(bucket.gradient), AsElement(bucket.gradient_wire), AsElement(bucket.parameter),
       AsElement(bucket.parameter_wire), AsElement(bucket.moment)},
      /*scatters=*/plan.operands.gradients >= 0, /*gathers=*/plan.results.parameters >= 0);
  const auto leaves = site.own_plan().subspan(sizeof(Plan) / sizeof(int64_t));
  for (size_t leaf = 0; leaf < leaves.size() / 2; ++leaf) {
    launch.AddLeaf(leaves[2 * leaf], leaves[2 * leaf + 1], find(&BucketRoles::gradients, leaf),
                   find(&BucketRoles::parameters, leaf));
  }
  launch.Launch(site.device(), execution.stream, site.kernel().code, bucket.blocks,
                {.factors = find(&BucketRoles::factors),
                 .ratios = find(&BucketRoles::ratios),
                 .sums = find(&BucketRoles::sums),
                 .reduced = find(&BucketRoles::reduced),
                 .kept = find(&BucketRoles::kept),
                 .mu = find(&BucketRoles::mu),
                 .nu = find(&BucketRoles::nu),
                 .master = find(&BucketRoles::master)});
}

}  // namespace jra
