#include "bench/measure.h"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/cuda.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <limits>

#include "kernel/cpu/machine.h"
#include "ops/cpu.h"
#include "train/cuda_graph.h"

namespace headwise::bench {
namespace {

constexpr std::int64_t kPoolSlack = 4099;  // a prime, so that successive fills start apart

double seconds_of(const std::function<void()>& work, at::Device device) {
  const auto now = [&] {
    if (device.is_cuda()) {
      torch::cuda::synchronize(device.index());
    }
    return std::chrono::steady_clock::now();
  };
  const auto start = now();
  work();
  return std::chrono::duration<double>(now() - start).count();
}

/// Prepares one run of a contender, and gives its seconds.
using Stopwatch = std::function<double()>;

/// What the runs add to a graph that only prepares them. The difference also leaves out the launch
/// and the wait, which would be most of a short call.
Stopwatch on_the_gpu(const Timed& timed, at::Device device, train::CudaGraphs& graphs,
                     std::int64_t number) {
  constexpr double kSecondsOfAGraph = 0.005;
  constexpr double kMostRuns = 10;
  const auto once = [&](bool with_run) {
    timed.prepare();
    if (with_run) {
      timed.run();
    }
  };
  once(true);
  const auto runs = static_cast<int>(
      std::clamp(kSecondsOfAGraph / seconds_of([&] { once(true); }, device), 1.0, kMostRuns));
  return [=, &graphs] {
    const auto seconds = [&](bool with_runs) {
      const auto work = [&] {
        for (int run = 0; run < runs; ++run) {
          once(with_runs);
        }
      };
      return seconds_of([&] { graphs.run(2 * number + (with_runs ? 1 : 0), work); }, device);
    };
    constexpr double kTick = 1e-9;
    return std::max((seconds(true) - seconds(false)) / runs, kTick);
  };
}

Stopwatch on_the_cpu(const Timed& timed) {
  return [&] {
    timed.prepare();
    return seconds_of(timed.run, at::kCPU);
  };
}

}  // namespace

std::vector<Timing> time_in_turn(const std::vector<Timed>& contenders, at::Device device,
                                 double seconds) {
  constexpr std::size_t kLeastRounds = 5;
  constexpr std::size_t kRoundsToCapture = 3;
  train::CudaGraphs graphs(device, /*required=*/false);
  std::vector<Stopwatch> stopwatches;
  stopwatches.reserve(contenders.size());
  for (const Timed& timed : contenders) {
    stopwatches.push_back(device.is_cuda()
                              ? on_the_gpu(timed, device, graphs, std::ssize(stopwatches))
                              : on_the_cpu(timed));
  }
  std::vector<std::vector<double>> times(contenders.size());
  std::size_t rounds = 0;
  const auto play_round = [&] {
    for (std::size_t turn = 0; turn < contenders.size(); ++turn) {
      const std::size_t i = (turn + rounds) % contenders.size();  // each goes first in its turn
      times[i].push_back(1000 * stopwatches[i]());
    }
    ++rounds;
  };
  const auto play = [&](double budget, std::size_t least_rounds) {
    std::ranges::fill(times, std::vector<double>());
    while (budget > 0 || times.front().size() < least_rounds) {
      budget -= seconds_of(play_round, device);
    }
  };
  play(seconds / 5, device.is_cuda() ? kRoundsToCapture : 1);
  play(seconds, kLeastRounds);
  if (const auto& reason = graphs.why_none(); reason && device.is_cuda()) {
    TORCH_WARN("these times include the host's, for lack of a CUDA graph: ", *reason);
  }

  std::vector<Timing> timings;
  for (std::vector<double>& sample : times) {
    std::ranges::sort(sample);
    const std::size_t n = sample.size();
    timings.push_back({sample[n / 2], (sample[3 * n / 4] - sample[n / 4]) / 2});
  }
  return timings;
}

double peak_memory(at::Device device, const std::function<void()>& work) {
  if (device.is_cuda()) {
    const auto allocated = [&] {
      return at::accelerator::getDeviceStats(device.index()).allocated_bytes[0];
    };
    at::accelerator::resetPeakStats(device.index());
    const std::int64_t before = allocated().current;
    work();
    return static_cast<double>(allocated().peak - before);
  }
  return os::peak_resident_bytes(work);
}

double saturate_cpu(double operations, at::ScalarType type) {
  constexpr double kLeastPerThread = 2.5e7;  // so that waking the threads counts for little
  const kernel::Workers workers = ops::torch_workers();
  const double wanted = std::max(operations, kLeastPerThread * static_cast<double>(workers.count));
  const bool in_pairs = type == at::kBFloat16 && kernel::has_bfloat16_products();
  std::atomic<double> done = 0;
  workers.run(workers.count, [&](std::int64_t /*worker*/) {
    while (done < wanted) {
      done += kernel::saturate_multiply_add(5'000, in_pairs);
    }
  });
  return done;
}

void read_once(at::TensorList tensors) {
  const kernel::Workers workers = ops::torch_workers();
  workers.run(workers.count, [&](std::int64_t worker) {
    for (const at::Tensor& x : tensors) {
      const kernel::Range own = kernel::nth_part(worker, workers.count, x.numel());
      kernel::saturate_memory(
          static_cast<const char*>(x.const_data_ptr()) + own.begin * x.element_size(),
          own.size() * x.element_size());
    }
  });
}

FreshValues::FreshValues(std::int64_t largest, const at::TensorOptions& options)
    : pool_(at::randn({largest + kPoolSlack}, options)) {}

void FreshValues::fill(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.detach().as_strided({tensor.numel()}, {1});  // in memory order
  flat.copy_(pool_.narrow(0, ++fills_ * 1009 % kPoolSlack, flat.numel()));
}

Difference difference(const at::Tensor& result, const at::Tensor& exact) {
  const at::Tensor errors = (result.to(at::kDouble) - exact).abs();
  const auto largest = errors.max().item<double>();
  if (!std::isfinite(largest)) {
    return {std::numeric_limits<double>::infinity(), std::numeric_limits<double>::infinity()};
  }
  const auto size = exact.abs().max().item<double>();
  // An exact result of zero, but for float64's own rounding, gives no scale to measure by.
  return {size > 1e-9 ? largest / size : largest, errors.square().mean().sqrt().item<double>()};
}

double rounding_tolerance(at::ScalarType type) {
  switch (type) {
    case at::kDouble:
      return 1e-12;
    case at::kHalf:
      return 8 * 0x1p-10;
    case at::kBFloat16:
      return 8 * 0x1p-7;
    default:
      return 1e-4;
  }
}

void require_right(const std::string& what, const at::Tensor& found, const at::Tensor& exact,
                   at::ScalarType type) {
  // One wrong element shows in the largest error, and a slight error in all of them in the RMS.
  const double tolerance = rounding_tolerance(type);
  const Difference error = difference(found.cpu(), exact);
  const double rms = error.rms / exact.square().mean().sqrt().item<double>();
  TORCH_CHECK(error.largest <= tolerance && rms <= tolerance / 4, what,
              " is wrong: its largest error is ", error.largest, " and its RMS error ", rms,
              ", where rounding explains ", tolerance, " and ", tolerance / 4);
}

}  // namespace headwise::bench
