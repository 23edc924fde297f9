// Times each pass of the CUDA kernel in every tile shape that may fit, for one row of `kShapes`.
// docs/cuda-kernel.md has the command, which defines WIDTH, OPTIONS and IN_GROUPS.
#include <algorithm>
#include <cstdio>
#include <memory>
#include <vector>

#include "kernel/cuda/variants.h"

namespace headwise::kernel::cuda {
namespace {

using Number = __nv_bfloat16;

constexpr std::array kCandidates{Shape{16, 32, 2}, Shape{16, 32, 3}, Shape{16, 32, 4},
                                 Shape{16, 64, 2}, Shape{16, 64, 3}, Shape{16, 64, 4},
                                 Shape{16, 64, 5}, Shape{32, 32, 2}, Shape{32, 64, 2}};

constexpr Variant variant_of(Shape shape, bool keeps_all_keys = false) {
  return {Element::BFloat16, WIDTH,       Options::OPTIONS, shape.warp_rows, shape.columns,
          shape.blocks,      shape.warps, IN_GROUPS,        keeps_all_keys};
}

void check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(cudaGetErrorString(error));
  }
}

__global__ void draw(Number* x, std::int64_t count, Dropout source) {
  if (const std::int64_t i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count) {
    x[i] = static_cast<std::int32_t>(source.row_code(i)) * 0x1.bp-31F;  // of variance 1
  }
}

/// Adds up the squares of `x - y` and of `y`.
__global__ void compare(const Number* x, const Number* y, std::int64_t count, float* sums) {
  float errors = 0;
  float squares = 0;
  for (std::int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
       i += gridDim.x * blockDim.x) {
    errors += powf(float(x[i]) - float(y[i]), 2);
    squares += powf(float(y[i]), 2);
  }
  atomicAdd(sums, errors);
  atomicAdd(sums + 1, squares);
}

class Case {
 public:
  /// `kind` is causal, full, window, alibi, softcap or bias. The first candidate sets the results.
  Case(const std::string& kind, std::int64_t batch, std::int64_t heads, std::int64_t length)
      : count_(batch * heads * length * WIDTH) {
    const Strides strides{count_ / batch, WIDTH, heads * WIDTH, 1};
    const auto input = [&] { return Input{random(count_), Element::BFloat16, strides}; };
    Problem& p = call_.problem = {batch, heads, heads,   length,  length,
                                  WIDTH, WIDTH, input(), input(), input()};
    p.scale = 1 / std::sqrt(float{WIDTH});
    p.reach_ahead = kind == "full" || kind == "bias" ? kUnlimited : 0;
    p.reach_back = kind == "window" ? length / 8 - 1 : kUnlimited;
    p.dropout.rate = Options::OPTIONS == Options::Dropout ? 0.2 : 0;
    p.alibi = kind == "alibi" ? zeros<float>(heads) : nullptr;
    p.softcap = kind == "softcap" ? 30 : 0;
    if (const std::int64_t square = length * length; kind == "bias") {
      p.bias = {random(heads * square), Element::BFloat16, {0, square, length, 1}};
      call_.grad_bias = {zeros<float>(heads * square), p.bias.strides};
    }
    call_.seed = zeros<std::int64_t>(1);
    call_.normalizers = zeros<Normalizer>(count_ / WIDTH);
    call_.scratch = zeros<QueryTerms>(count_ / WIDTH);
    call_.grad_out = input();
    for (Rows* result : {&call_.out, &call_.grad_q, &call_.grad_k, &call_.grad_v}) {
      *result = {zeros<Number>(count_), strides};
    }
    constexpr Variant kFirst = variant_of(kCandidates[0]);
    run<Forward<kFirst>>(call_);
    run<QueryGradients<kFirst>>(call_);
    run<KeyGradients<kFirst>>(call_);
  }

  /// A pass is left out where its sums alone would leave a thread too few registers.
  template <Shape kShape>
  void print_row() {
    constexpr Variant kVariant = variant_of(kShape);
    constexpr int kFree = std::min(255, 512 / kShape.blocks) - 30;
    constexpr int kScores = kShape.warp_rows * kShape.columns / kLanes;
    constexpr int kSums = kShape.warp_rows * WIDTH / kLanes;
    std::printf("{%d, %d, %d}", kShape.warp_rows, kShape.columns, kShape.blocks);
    if constexpr (kScores + kSums <= kFree) {
      print<Forward<kVariant>>("forward", &Arguments::out);
    }
    if constexpr (2 * kScores + kSums <= kFree) {
      print<QueryGradients<kVariant>>("queries", &Arguments::grad_q);
    }
    if constexpr (2 * kScores + 2 * kSums <= kFree) {
      print<KeyGradients<kVariant>>("keys", &Arguments::grad_k);
      if constexpr (!kVariant.takes_all()) {
        if (call_.problem.keys <= kVariant.block_rows()) {
          print<KeyGradients<variant_of(kShape, true)>>("whole head", &Arguments::grad_q);
        }
      }
    }
    std::printf("\n");
  }

 private:
  template <class Kernel>
  static void run(const Arguments& call) {
    launch<Kernel>(Kernel::Blocks::count(call.problem), nullptr, call);
  }

  /// The median microseconds. It throws if the `result` differs from the first candidate's.
  template <class Kernel>
  void print(const char* name, Rows Arguments::* result) {
    Arguments own = call_;
    (own.*result).data = random(count_);
    std::array<cudaEvent_t, 8> events;
    for (cudaEvent_t& event : events) {
      check(cudaEventCreate(&event));
      run<Kernel>(own);
      check(cudaEventRecord(event));
    }
    float* sums = zeros<float>(2);
    compare<<<256, 256>>>(static_cast<Number*>((own.*result).data),
                          static_cast<Number*>((call_.*result).data), count_, sums);
    std::array<float, 2> squares;
    check(cudaMemcpy(squares.data(), sums, sizeof(squares), cudaMemcpyDefault));
    if (!(squares[0] < 1e-4 * squares[1])) {
      throw std::runtime_error(std::string(name) + " is wrong");
    }
    std::array<float, events.size() - 1> times;
    for (std::size_t i = 0; i < times.size(); ++i) {
      check(cudaEventElapsedTime(&times[i], events[i], events[i + 1]));
    }
    std::ranges::sort(times);
    std::printf("  %s %.1f", name, 1000 * times[times.size() / 2]);
  }

  template <class T>
  T* zeros(std::int64_t count) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, count * sizeof(T)));
    check(cudaMemset(memory, 0, count * sizeof(T)));
    return static_cast<T*>(memory_.emplace_back(memory, cudaFree).get());
  }

  Number* random(std::int64_t count) {
    Number* x = zeros<Number>(count);
    draw<<<divide_up(count, 256), 256>>>(x, count, {0, memory_.size()});
    return x;
  }

  std::int64_t count_;
  Arguments call_;
  std::vector<std::shared_ptr<void>> memory_;
};

}  // namespace
}  // namespace headwise::kernel::cuda

/// Each four arguments are a kind of call, B, H and L.
int main(int count, char** arguments) {
  using namespace headwise::kernel::cuda;
  for (char** each = arguments + 1; each + 4 <= arguments + count; each += 4) {
    std::printf("%s, %s x %s x %s\n", each[0], each[1], each[2], each[3]);
    Case problem(each[0], std::stol(each[1]), std::stol(each[2]), std::stol(each[3]));
    [&]<std::size_t... kIndices>(std::index_sequence<kIndices...>) {
      (problem.print_row<kCandidates[kIndices]>(), ...);
    }(std::make_index_sequence<kCandidates.size()>());
  }
}
