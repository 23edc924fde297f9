#include "ops/attention/backends/amx.h"

#include <ATen/native/CPUBlas.h>

#include "ops/attention/backends/torch_plan.h"
#include "ops/node.h"

namespace headwise::ops {
namespace {

/// The least sizes at which LibTorch's products repay its packing and its slower softmax.
struct BreakEven {
  std::int64_t width;
  std::int64_t queries;
  // The elements of one head's keys. headwise skips more of what `causal` hides.
  std::int64_t plain_elements;
  std::int64_t causal_elements;
};

constexpr BreakEven kForward{32, 128, 1 << 13, 1 << 15};
constexpr BreakEven kWithBackward{80, 768, 1 << 16, 1 << 17};

bool is_large_enough(const Call& call) {
  const bool has_backward = records_gradients(call.trainables());
  const BreakEven& least = has_backward ? kWithBackward : kForward;
  const std::int64_t width = call.k.size(3);
  // LibTorch multiplies a lone query by the keys as they are, where headwise first widens them.
  const bool is_lone_query =
      !has_backward && call.queries() == 1 && call.heads() == call.kv_heads();
  return width >= least.width && (call.queries() >= least.queries || is_lone_query) &&
         call.keys() * width >= (call.hides_ahead() ? least.causal_elements : least.plain_elements);
}

}  // namespace

bool suits_amx(const Call& call) {
  // Apart from autograd, the torch backend would compute the forward pass twice.
  if (call.q.scalar_type() != at::kBFloat16 || call.standalone || !call.v.defined() ||
      call.v.size(3) != call.k.size(3) || !is_large_enough(call)) {
    return false;
  }
  const Plan plan = make_plan(call);
  return plan.kernel == FusedKernel::Cpu && plan.masked == Masked::Nothing;
}

bool has_amx() { return at::native::cpublas::could_pack(at::kBFloat16); }

}  // namespace headwise::ops
