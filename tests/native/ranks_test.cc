// Runs the kernels as one process with several devices does, which JAX cannot do on a single GPU,
// and under the sanitizers, which cannot run JAX. Usage: ranks_test [BATCHES [GPUS]]
#include "ranks.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <thread>

#include "routing_test.h"
#include "runtime/launch_bucket.h"
#include "runtime/launch_combined.h"
#include "symmetric_test.h"

#if defined(JRA_PLATFORM_CUDA)
#include "platform/vendor.h"
#endif

namespace jra::testing {
namespace {

constexpr uint64_t kNans = 0x7fc000007fc00000;
constexpr uint32_t kBlocks = 8;  // 8 ranks of that many fit on one GPU.
constexpr Reduction kSum = {Combiner::kSumFloat32, {}};

Values Sum(const std::vector<Values>& inputs) {
  Values sum = inputs[0];
  for (size_t rank = 1; rank < inputs.size(); ++rank) {
    std::ranges::transform(sum, inputs[rank], sum.begin(), std::plus());
  }
  return sum;
}

Values Shard(const Values& values, size_t rank, size_t ranks) {
  const size_t size = values.size() / ranks;
  return {values.begin() + rank * size, values.begin() + (rank + 1) * size};
}

Values Expected(std::string_view kernel, const std::vector<Values>& inputs, size_t rank) {
  const size_t ranks = inputs.size();
  if (kernel == "ppermute") return inputs[(rank + ranks - 1) % ranks];
  if (kernel == "pbroadcast") return inputs[0];
  if (kernel == "psum_scatter") return Shard(Sum(inputs), rank, ranks);
  if (kernel != "all_gather" && kernel != "all_to_all") return Sum(inputs);
  Values joined;
  for (const Values& input : inputs) {
    const Values part = kernel == "all_gather" ? input : Shard(input, rank, ranks);
    joined.insert(joined.end(), part.begin(), part.end());
  }
  return joined;
}

class Tests {
 public:
  explicit Tests(int gpus) : ranks_(gpus) {
    for (uint32_t rank = 0; rank < kMaxRanks; ++rank) pools_.emplace_back(ranks_, rank);
  }

  // Each batch is launched back to back, over random groups that overlap.
  void RandomCallsAreExact(uint32_t count, int batches, uint32_t first_epoch) {
    Restart();
    for (uint32_t rank = 0; rank < count; ++rank) ranks_.device(rank).SetEpochs(first_epoch);
    for (int batch = 0; batch < batches; ++batch) {
      std::vector<std::vector<Part>> parts(count);
      for (Pool& pool : pools_) pool.Clear();
      for (const Kernel& kernel : Catalogue()) {
        if (kernel.family == Family::kCollective || kernel.family == Family::kNorm) {
          AddCall(kernel, count, 1, parts);
        }
        if (kernel.code.combined) AddCall(kernel, count, 2 + random_() % 3, parts);
      }
      ranks_.OnThreads(count, [&](uint32_t rank) {
        for (const Part& part : parts[rank]) part.launch();
      });
      Expect(!ranks_.runtime().FindFault(), ranks_.runtime().FindFault().value_or(""));
      for (const std::vector<Part>& of_rank : parts) {
        for (const Part& part : of_rank) part.check();
      }
    }
  }

  void SymmetricRoundsAreExact(uint32_t count, int batches) {
    for (const uint32_t floats : {3, 4096, 300'001}) {
      Restart();
      SymmetricTest(ranks_, count, floats).RoundsAreExact(4 * (floats > 4096 ? 1 : batches));
    }
  }

  void RoutedRowsAreExact(uint32_t count, uint32_t first_epoch) {
    Restart();
    for (uint32_t rank = 0; rank < count; ++rank) ranks_.device(rank).SetEpochs(first_epoch);
    for (const uint32_t hidden : {32, 1056})
      RoutingTest(ranks_, pools_, count).RowsArriveAndReturn(hidden);
  }

  void PacketsAreErasedBeforeEpochsRepeat() {
    Restart();
    const auto packets_left = [&](uint32_t first_epoch, bool bulk) {
      for (uint32_t rank = 0; rank < 2; ++rank) ranks_.device(rank).SetEpochs(first_epoch);
      for (int call = 0; call < 2; ++call) SumOnes(2, bulk, [](uint32_t) { return 1; });
      auto channel = std::make_unique<Channel>();
      ranks_.Copy(0, channel.get(), ranks_.device(0).arena().memory.get() + ChannelsOffset(0, 1),
                  sizeof(Channel));
      return std::ranges::count_if(channel->banks, [](const Bank& bank) {
        return std::ranges::any_of(bank.packets,
                                   [](std::byte byte) { return byte != std::byte{}; });
      });
    };
    Expect(packets_left(kFirstEpoch, false) == 2, "both banks should hold old packets");
    Expect(packets_left(kLastEpoch - 1, true) == 0, "old packets outlived the wrap");
  }

  void FaultsFillEveryResultAndNameThePeer(bool bulk) {
    const auto expect_fault = [&](const std::vector<Values>& results, const char* words) {
      for (const Values& result : results) {
        Expect(std::ranges::all_of(result, [](float x) { return std::isnan(x); }), "not filled");
      }
      const std::string message = ranks_.runtime().FindFault().value_or("no fault");
      Expect(message.find(words) != std::string::npos, message);
    };
    Restart();
    expect_fault(SumOnes(4, bulk, [](uint32_t rank) { return rank == 2 ? 7 : 1; }), "rank 2 ");
    expect_fault(SumOnes(4, bulk, [](uint32_t) { return 1; }), "met a different call");
    Restart(0.2);
    expect_fault(SumOnes(4, bulk, [](uint32_t) { return 1; }, 3), "waited 0.2 s for rank 3");

    Restart();
    const uint32_t running = 1;
    auto* control = reinterpret_cast<Control*>(ranks_.device(0).arena().memory.get());
    ranks_.Copy(0, &control->blocks[0].running, &running, sizeof(running));
    SumOnes(2, bulk, [](uint32_t) { return 1; });
    expect_fault({}, "ran at the same time as another");
  }

  void FaultsFillEachOperandWithItsOwnPoison(const Kernel& kernel) {
    Restart();
    constexpr float kLargestInt = std::bit_cast<float>(0x7f7f7f7f);  // of int8, four times
    const OperandType types[] = {{kNans, kSum}, {0x7f7f7f7f7f7f7f7f, {Combiner::kSum32, {}}}};
    std::vector<std::vector<Buffer>> results(2);
    std::vector<CombinedLaunch> launches;
    for (uint32_t rank = 0; rank < 2; ++rank) {
      launches.emplace_back(kernel.code, ranks_.GroupOf(rank, Ranks::First(2), 1 + rank), Route());
      for (const OperandType& type : types) {
        const auto put = [&](size_t count) {
          return Buffer{pools_[rank].Put(Values(count, 1)), 301 * sizeof(float)};
        };
        const auto size = [](Split split) { return split == Split::kRuns ? 602 : 301; };
        results[rank].push_back(put(size(kernel.code.output)));
        launches[rank].AddOperand(put(size(kernel.code.input)), results[rank].back(), type);
      }
    }
    ranks_.OnThreads(2, [&](uint32_t rank) {
      launches[rank].Launch(ranks_.device(rank), ranks_.stream(rank), kBlocks);
    });
    for (uint32_t rank = 0; rank < 2; ++rank) {
      const auto all = [&](size_t operand, auto is_poison) {
        return std::ranges::all_of(pools_[rank].Get(results[rank][operand].bytes), is_poison);
      };
      Expect(all(0, [](float x) { return std::isnan(x); }), "floats are not filled");
      Expect(all(1, [](float x) { return x == kLargestInt; }), "integers are not filled");
    }
  }

  // With these factors, Adam subtracts the sum of the gradients. After a fault, all is NaN.
  void AdamPassIsExactOrPoisoned(uint32_t count, bool mismatch) {
    Restart();
    const size_t size = 200003, shard = (size / (count * kSliceUnit) + 1) * kSliceUnit;
    const Values factors = {1, 1, 0, 0, 0, 1, 0, 0, 1, 1, 1, 0, 0, 0, 1, 0};
    std::vector<Values> gradients;
    std::vector<std::span<std::byte>> weights(count), mus(count);
    for (uint32_t rank = 0; rank < count; ++rank) gradients.push_back(RandomValues(size));
    std::vector<std::function<void()>> launches;
    for (uint32_t rank = 0; rank < count; ++rank) {
      const auto put = [&](const Values& values) {
        pools_[rank].Put(Values(4));  // Aligns what follows.
        return pools_[rank].Put(values);
      };
      constexpr Element kFloat32 = Element::kFloat32;
      BucketLaunch launch(ranks_.GroupOf(rank, Ranks::First(count), 1 + (mismatch && rank == 1)),
                          {kFloat32, kFloat32, kFloat32, kFloat32, kFloat32}, true, true);
      weights[rank] = put(Values(size));
      mus[rank] = put(Values(shard));
      launch.AddLeaf(size, false, put(gradients[rank]), weights[rank]);
      const BucketBuffers buffers = {
          .factors = put(factors), .mu = mus[rank], .nu = put(Values(shard))};
      launches.push_back([=, this]() mutable {
        launch.Launch(ranks_.device(rank), ranks_.stream(rank),
                      FindKernel("optimizer", "adam").code, platform::kIsGpu ? 2 : 1, buffers);
      });
    }
    ranks_.OnThreads(count, [&](uint32_t rank) { launches[rank](); });
    Expect(ranks_.runtime().FindFault().has_value() == mismatch, "the fault is not as expected");
    const auto is_right = [&](float x, float sum) { return mismatch ? std::isnan(x) : x == -sum; };
    for (uint32_t rank = 0; rank < count; ++rank) {
      Expect(std::ranges::equal(pools_[rank].Get(weights[rank]), Sum(gradients), is_right),
             "the weights are wrong");
      Expect(std::isnan(pools_[rank].Get(mus[rank]).back()) == mismatch, "the state is wrong");
    }
  }

 private:
  struct Part {
    std::function<void()> launch;
    std::function<void()> check;
  };

  void Restart(double timeout_seconds = 20) {
    ranks_.Restart(timeout_seconds);
    for (Pool& pool : pools_) pool.Clear();
  }

  Values RandomValues(size_t count) {
    Values values(count);
    for (float& value : values) value = std::uniform_real_distribution<float>(-100, 100)(random_);
    return values;
  }

  // The first `callers` of `count` ranks take part.
  std::vector<Values> SumOnes(uint32_t count, bool bulk,
                              std::function<uint32_t(uint32_t)> signature,
                              uint32_t callers = kMaxRanks) {
    std::vector<std::span<std::byte>> buffers;
    for (uint32_t rank = 0; rank < std::min(count, callers); ++rank) {
      buffers.push_back(pools_[rank].Put(Values(3000, 1)));
    }
    Call call = {FindKernel("psum", bulk ? "one_shot_bulk" : "one_shot_packets").code, kBlocks,
                 kSum, kNans};
    call.code.min_block_words = 128;
    ranks_.OnThreads(buffers.size(), [&](uint32_t rank) {
      LaunchCollective(ranks_.device(rank), ranks_.stream(rank),
                       ranks_.GroupOf(rank, Ranks::First(count), signature(rank)), call,
                       {buffers[rank]}, {buffers[rank]});
    });
    std::vector<Values> results;
    for (uint32_t rank = 0; rank < buffers.size(); ++rank) {
      results.push_back(pools_[rank].Get(buffers[rank]));
    }
    return results;
  }

  void AddCall(const Kernel& kernel, uint32_t count, uint32_t operands,
               std::vector<std::vector<Part>>& parts) {
    std::vector<int64_t> members = Ranks::First(count);
    std::ranges::shuffle(members, random_);
    if (random_() % 3 == 0) members.resize(2 + random_() % (count - 1));
    const uint32_t size = members.size();
    std::string name = std::string(kernel.operation) + " " + std::string(kernel.algorithm) + " of";
    std::vector<std::vector<Values>> inputs(operands);  // by operand, then by rank
    for (std::vector<Values>& operand : inputs) {
      size_t shard = random_() % 2 ? size_t{32} << random_() % 8 : 1 + random_() % 4000;
      if (kernel.code.reads_operands) shard = RoundUp(shard, kDirectUnit / sizeof(float));
      name.append(" ").append(std::to_string(shard) + " x " + std::to_string(size));
      for (uint32_t rank = 0; rank < size; ++rank) operand.push_back(RandomValues(shard * size));
    }
    const uint32_t signature = random_(), blocks = 1 + random_() % kBlocks;

    for (uint32_t rank = 0; rank < size; ++rank) {
      const uint32_t slot = members[rank];
      const auto peer = [&](uint32_t other) { return other % size - (other % size > rank); };
      Call call = {kernel.code, blocks, kSum, kNans, {peer(rank + size - 1), peer(rank + 1)}};
      call.code.min_block_words = 64;
      const Group group = ranks_.GroupOf(slot, members, signature);
      std::vector<Values> own, expected;
      for (const std::vector<Values>& operand : inputs) {
        own.push_back(operand[rank]);
        expected.push_back(Expected(kernel.operation, operand, rank));
      }
      parts[slot].push_back(kernel.family == Family::kNorm
                                ? NormPart(call, group, own[0], expected[0], name)
                                : CollectivePart(call, group, own, expected, name));
    }
  }

  Part CollectivePart(Call call, Group group, const std::vector<Values>& operands,
                      const std::vector<Values>& expected, const std::string& name) {
    Pool& pool = pools_[group.slot];
    const auto put = [&](const Values& values) {
      return Buffer{pool.Put(values), values.size() * sizeof(float) / group.size};
    };
    std::vector<Buffer> inputs, outputs;
    for (size_t index = 0; index < operands.size(); ++index) {
      inputs.push_back(put(operands[index]));
      outputs.push_back(put(Values(expected[index].size(), -1)));
    }
    return {[=, this] { Launch(call, group, inputs, outputs); },
            [=, &pool] {
              for (size_t index = 0; index < outputs.size(); ++index) {
                Expect(pool.Get(outputs[index].bytes) == expected[index], name + " is wrong");
              }
            }};
  }

  void Launch(const Call& call, const Group& group, const std::vector<Buffer>& inputs,
              const std::vector<Buffer>& outputs) {
    const Device& device = ranks_.device(group.slot);
    const platform::Stream stream = ranks_.stream(group.slot);
    if (inputs.size() == 1)
      return LaunchCollective(device, stream, group, call, inputs[0], outputs[0]);
    CombinedLaunch launch(call.code, group, call.route);
    for (size_t index = 0; index < inputs.size(); ++index) {
      launch.AddOperand(inputs[index], outputs[index], {call.poison, call.reduction});
    }
    launch.Launch(device, stream, call.max_blocks);
  }

  // One row, with a residual of zeros and a weight of ones.
  Part NormPart(Call call, Group group, const Values& values, const Values& sum,
                const std::string& name) {
    Pool& pool = pools_[group.slot];
    const uint32_t hidden = sum.size();
    const NormCall norm = {hidden,
                           Element::kFloat32,
                           Element::kFloat32,
                           Element::kFloat32,
                           0,
                           pool.Put(values),
                           pool.Put(Values(hidden, 0)),
                           pool.Put(Values(hidden, 1)),
                           pool.Put(Values(hidden, -1)),
                           pool.Put(Values(hidden, -1))};
    return {[=, this] {
              LaunchNorm(ranks_.device(group.slot), ranks_.stream(group.slot), group, call, norm);
            },
            [=, &pool] {
              const double root =
                  std::sqrt(std::inner_product(sum.begin(), sum.end(), sum.begin(), 0.0) / hidden);
              const auto close = [&](float normed, float x) {
                return std::abs(normed - x / root) < 1e-4;
              };
              Expect(pool.Get(norm.new_residual) == sum &&
                         std::ranges::equal(pool.Get(norm.normed), sum, close),
                     name + " is wrong");
            }};
  }

  Ranks ranks_;
  std::vector<Pool> pools_;
  std::mt19937 random_{1};
};

#if defined(JRA_PLATFORM_CUDA)
void NoThreadIsLeftWithAContext() {
  bool has_context = true;
  std::thread([&] {
    platform::CreateStream(0);
    platform::AllocateShareable(0, 1);
    platform::AllocateHostVisible(0, 1);
    has_context = platform::vendor::Selected() != nullptr;
  }).join();
  Expect(!has_context, "a new thread has a context after it allocated and freed");
}
#endif

}  // namespace
}  // namespace jra::testing

int main(int argc, char** argv) {
  // Streams that shared a hardware queue would wait for each other.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  setenv("GPU_MAX_HW_QUEUES", "16", 0);
  const int batches = argc > 1 ? std::stoi(argv[1]) : 10;
  jra::testing::Tests tests(argc > 2 ? std::stoi(argv[2]) : 1);

  int passed = 0, failed = 0;
  const auto run = [&](const std::string& name, const std::function<void()>& test) {
    try {
      test();
      ++passed;
    } catch (const std::exception& error) {
      std::printf("FAILED %s: %s\n", name.c_str(), error.what());
      ++failed;
    }
  };
  for (const uint32_t count : {2, 3, 4, 8}) {
    const std::string ranks = std::to_string(count) + " ranks";
    run(ranks, [&] { tests.RandomCallsAreExact(count, batches, jra::kFirstEpoch); });
    run(ranks + " with a symmetric buffer", [&] { tests.SymmetricRoundsAreExact(count, batches); });
    run(ranks + " across the wrap",
        [&] { tests.RandomCallsAreExact(count, 2, jra::kLastEpoch - 8); });
    run(ranks + " routing rows", [&] { tests.RoutedRowsAreExact(count, jra::kLastEpoch - 8); });
    run(ranks + " in Adam", [&] { tests.AdamPassIsExactOrPoisoned(count, false); });
  }
  run("a fault in Adam", [&] { tests.AdamPassIsExactOrPoisoned(3, true); });
  run("erasure", [&] { tests.PacketsAreErasedBeforeEpochsRepeat(); });
  run("faults with packets", [&] { tests.FaultsFillEveryResultAndNameThePeer(false); });
  run("faults in bulk", [&] { tests.FaultsFillEveryResultAndNameThePeer(true); });
  for (const jra::Kernel& kernel : jra::Catalogue()) {
    if (!kernel.code.combined) continue;
    run("faults in a combined " + std::string(kernel.operation),
        [&] { tests.FaultsFillEachOperandWithItsOwnPoison(kernel); });
  }
#if defined(JRA_PLATFORM_CUDA)
  run("contexts", jra::testing::NoThreadIsLeftWithAContext);
#endif
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}
