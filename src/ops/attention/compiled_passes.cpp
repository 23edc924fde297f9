#include "ops/attention/compiled_passes.h"

#include "ops/attention/backends/backends.h"
#include "ops/attention/heads.h"

namespace headwise::ops {
namespace {

/// `x` itself if it is just like `empty` and shares no memory, and else a copy in `empty`.
at::Tensor in_place_of(const at::Tensor& empty, const at::Tensor& x) {
  const bool fits = x.strides() == empty.strides() && x.scalar_type() == empty.scalar_type() &&
                    x.storage_offset() == 0 && x.storage().use_count() == 1;
  return fits ? x : empty.copy_(x);
}

}  // namespace

Tensors empty_forward_results(const Call& call) {
  const at::Tensor& q = call.q;
  return {call.v.defined() ? empty_heads_like(q, call.result_width(), call.result_type())
                           : q.new_empty_symint(call.score_sizes()),
          empty_normalizers(q)};
}

Trainables empty_backward_results(const CallTensors& call, const Wanted& wanted) {
  const Trainables inputs = call.trainables();
  Trainables gradients;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (const at::Tensor& x = inputs[i]; wanted[i]) {
      gradients[i] = i <= kV ? empty_heads_like(x, x.sym_size(3), x.scalar_type())
                             : x.new_empty_symint(x.sym_sizes());
    }
  }
  return gradients;
}

Tensors compiled_forward(Call call, Backend backend) {
  call.is_compiled = true;
  const BackendEntry& entry = entry_to_run(call, backend);
  const Tensors empty = empty_forward_results(call);
  const Tensors results = entry.passes != nullptr ? entry.passes(call).forward(call)
                                                  : Tensors{entry.run(call), empty[1].zero_()};
  return {in_place_of(empty[0], results[0]), results[1]};
}

Trainables compiled_backward(Call call, Backend backend, const Tensors& results,
                             const at::Tensor& grad_out, const Wanted& wanted) {
  call.is_compiled = true;
  const BackendEntry& entry = entry_to_run(call, backend);
  const Trainables found = entry.passes != nullptr
                               ? entry.passes(call).backward(
                                     call, {results[0], results[1].contiguous()}, grad_out, wanted)
                               : differentiate(entry.run, call, grad_out, wanted);
  Trainables gradients = empty_backward_results(call, wanted);
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    gradients[i] = wanted[i] ? in_place_of(gradients[i], found[i]) : at::Tensor();
  }
  return gradients;
}

at::Tensor compiled_tangent(const Call& call, const Trainables& tangents) {
  return in_place_of(empty_forward_results(call)[0], tangent_in_blocks(call, tangents));
}

}  // namespace headwise::ops
