#include "ops/layers/rotary.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/complex.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/imag.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/real.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <mutex>

#include "kernel/cpu/rotary/rotary.h"
#include "ops/layers/fused.h"

namespace headwise::ops {
namespace {

/// The most numbers in one cached tensor of rotations.
constexpr std::int64_t kMostCached = std::int64_t{1} << 22;

at::ScalarType rotation_type(const at::Tensor& x) {
  return at::promote_types(x.scalar_type(), at::kFloat);
}

/// A tracer cannot follow a tensor that is copied from memory, so it gets one made of numbers.
at::Tensor frequencies_for(const at::Tensor& x, const RotaryOptions& options, at::Device device,
                           bool is_traced) {
  const at::TensorOptions exact = at::device(device).dtype(at::kDouble);
  const std::vector<double>& given = options.frequencies();
  if (given.empty()) {
    const std::int64_t pairs =
        turned_width(x.sym_size(-1).guard_int(__FILE__, __LINE__), options) / 2;
    return at::pow(options.base(), at::arange(pairs, exact) / -pairs);
  }
  if (!is_traced) {
    return at::tensor(given, exact);
  }
  Tensors numbers(given.size());
  std::ranges::transform(given, numbers.begin(),
                         [&](double each) { return at::full({1}, each, exact); });
  return at::cat(numbers);
}

/// The cosines and the sines, [..., pairs].
std::array<at::Tensor, 2> cos_and_sin(const at::Tensor& x, const at::Tensor& positions,
                                      const RotaryOptions& options, bool is_traced = false) {
  const at::Tensor angles =
      positions.unsqueeze(-1) * frequencies_for(x, options, positions.device(), is_traced);
  return {angles.cos().to(rotation_type(x)), angles.sin().to(rotation_type(x))};
}

/// `x` with `turn` applied to its first `width` features.
template <class Turn>
at::Tensor with_first_turned(const at::Tensor& x, const c10::SymInt& width, const Turn& turn) {
  if (width == x.sym_size(-1)) {
    return turn(x);
  }
  const Tensors parts = x.split_with_sizes_symint({width, x.sym_size(-1) - width}, -1);
  return at::cat({turn(parts[0]), parts[1]}, -1);
}

/// Rows for [B,L] positions, broadcast over the heads of `x` if it has any.
at::Tensor by_head(const at::Tensor& x, const at::Tensor& rows) {
  return rows.dim() == 3 && x.dim() == 4 ? rows.unsqueeze(1) : rows;
}

at::Tensor rotated_in_real_numbers(const at::Tensor& x, const at::Tensor& cos,
                                   const at::Tensor& sin, RotaryPairing pairing) {
  const bool adjacent = pairing == RotaryPairing::Adjacent;
  const Tensors pair =
      adjacent ? Tensors{x.slice(-1, 0, {}, 2), x.slice(-1, 1, {}, 2)} : x.chunk(2, -1);
  const std::array results{pair[0] * cos - pair[1] * sin, pair[1] * cos + pair[0] * sin};
  return (adjacent ? at::stack(results, -1).reshape_as(x) : at::cat(results, -1))
      .to(x.scalar_type());
}

at::Tensor rotated_by_formula(const at::Tensor& x, const at::Tensor& rows) {
  const bool adjacent = rows.is_complex();
  const Tensors parts =
      adjacent ? Tensors{at::real(rows), at::imag(rows)} : rows.tensor_split(2, -1);
  return rotated_in_real_numbers(x, parts[0], parts[1],
                                 adjacent ? RotaryPairing::Adjacent : RotaryPairing::SplitHalves);
}

/// A real or complex [B,H,L,*], [B,L,*] or [L,*] tensor, as floats that broadcast to [B,H,L,*].
kernel::Output as_array(const at::Tensor& x) {
  const auto along = [&](std::int64_t dim) {
    return x.size(dim) == 1 ? 0 : x.stride(dim) * (x.is_complex() ? 2 : 1);
  };
  return {static_cast<float*>(x.data_ptr()),
          {x.dim() > 2 ? along(0) : 0, x.dim() > 3 ? along(1) : 0, along(-2)}};
}

/// For float32 on a CPU. A `direction` of -1 turns back, which is the backward pass.
at::Tensor rotated_in_one_pass(const at::Tensor& x, const at::Tensor& rows, float direction) {
  const at::Tensor from = x.stride(-1) == 1 ? x : x.detach().contiguous();
  at::Tensor out = at::empty_like(from);
  out = out.stride(-1) == 1 ? out : at::empty_like(from, at::MemoryFormat::Contiguous);
  kernel::rotate({.batch = x.dim() > 2 ? x.size(0) : 1,
                  .heads = x.dim() > 3 ? x.size(1) : 1,
                  .length = x.size(-2),
                  .pairs = x.size(-1) / 2,
                  .adjacent = rows.is_complex(),
                  .direction = direction,
                  .x = as_array(from),
                  .angles = as_array(rows),
                  .out = as_array(out)},
                 torch_workers());
  return out;
}

/// A pair (a, b) is the complex number a + bi, and one multiplication rotates it.
at::Tensor rotated_as_complex(const at::Tensor& x, const at::Tensor& rows, float direction) {
  const at::NoGradGuard no_gradients;
  at::Tensor pairs = x.to(rotation_type(x)).unflatten(-1, {x.size(-1) / 2, 2});
  const auto is_even = [](std::int64_t n) { return n % 2 == 0; };
  if (pairs.stride(-1) != 1 || !is_even(pairs.storage_offset()) ||
      !std::all_of(pairs.strides().begin(), pairs.strides().end() - 1, is_even)) {
    pairs = pairs.clone(at::MemoryFormat::Contiguous);
  }
  const at::Tensor turn = direction < 0 ? rows.conj_physical() : rows;
  return at::view_as_real(at::view_as_complex(pairs) * turn)
      .flatten(-2)
      .to(x.scalar_type())
      .detach();
}

at::Tensor wholly_rotated(const at::Tensor& x, const at::Tensor& rows) {
  const bool in_one_pass = suits_kernel(x) && rows.stride(-1) == 1;
  if (!is_plain(x) || !is_plain(rows) || !(in_one_pass || rows.is_complex())) {
    return rotated_by_formula(x, rows);
  }
  const auto turn = in_one_pass ? rotated_in_one_pass : rotated_as_complex;
  const auto formula = [=](const Tensors& t) { return Tensors{rotated_by_formula(t[0], rows)}; };
  const auto backward = [=](const Tensors& /*saved*/, const Tensors& grads,
                            const std::vector<bool>& /*needed*/) {
    return Tensors{turn(grads[0], rows, -1)};
  };
  return attach_layer({"RotaryBackward", {x}, formula, backward, {}, {true}},
                      {turn(x, rows, 1)})[0];
}

/// Built on the host, and so complete before any stream or CUDA graph can read it.
at::Tensor rotations_to_cache(const at::Tensor& x, std::int64_t count,
                              const RotaryOptions& options) {
  const c10::InferenceMode usable_in_any_mode(false);
  const c10::impl::ForceDispatchKeyGuard outside_any_transform(c10::default_included_set,
                                                               c10::default_excluded_set);
  return rotations_at(x, at::arange(count), options).to(x.device());
}

}  // namespace

std::int64_t turned_width(std::int64_t head_width, const RotaryOptions& options) {
  const std::int64_t pairs = std::ssize(options.frequencies());
  return options.width().value_or(pairs > 0 ? 2 * pairs : head_width);
}

/// A row is a complex number for each pair if those are adjacent, and else their cosines and then
/// their sines.
at::Tensor rotations_at(const at::Tensor& x, const at::Tensor& positions,
                        const RotaryOptions& options) {
  const auto [cos, sin] = cos_and_sin(x, positions, options);
  const bool adjacent = options.pairing() == RotaryPairing::Adjacent;
  return adjacent ? at::complex(cos, sin) : at::cat({cos, sin}, -1);
}

at::Tensor first_rotations(const at::Tensor& x, std::int64_t count, const RotaryOptions& options) {
  const auto rows = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(count)));
  if (rows * x.size(-1) > kMostCached) {
    return {};
  }
  // None is ever freed: a CUDA graph may point into it, and CUDA may be gone at exit.
  using Key = std::tuple<at::DeviceType, at::DeviceIndex, at::ScalarType, std::int64_t,
                         std::int64_t, RotaryPairing, double, std::vector<double>>;
  static auto& cache = *new std::map<Key, at::Tensor>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  at::Tensor& cached = cache[{x.device().type(), x.device().index(), rotation_type(x), rows,
                              turned_width(x.size(-1), options), options.pairing(), options.base(),
                              options.frequencies()}];
  if (!cached.defined()) {
    cached = rotations_to_cache(x, rows, options);
  }
  return cached.narrow(0, 0, count);
}

at::Tensor rotated(const at::Tensor& x, const at::Tensor& rotations) {
  return with_first_turned(
      x, rotations.size(-1) * (rotations.is_complex() ? 2 : 1),
      [&](const at::Tensor& y) { return wholly_rotated(y, by_head(x, rotations)); });
}

at::Tensor rotated_for_tracing(const at::Tensor& x, const at::Tensor& positions,
                               const RotaryOptions& options) {
  const auto [cos, sin] = cos_and_sin(x, positions, options, /*is_traced=*/true);
  const Tensors rows{by_head(x, cos), by_head(x, sin)};
  return with_first_turned(x, 2 * cos.sym_size(-1), [&](const at::Tensor& y) {
    return rotated_in_real_numbers(y, rows[0], rows[1], options.pairing());
  });
}

void check_rotary(const char* owner, std::int64_t head_width, const RotaryOptions& options) {
  const std::vector<double>& frequencies = options.frequencies();
  const std::int64_t width = turned_width(head_width, options);
  TORCH_CHECK(width % 2 == 0 || options.width(), owner,
              ": rotary positions need an even d_k, but it is ", width);
  TORCH_CHECK(width % 2 == 0 && width <= head_width && options.width().value_or(1) > 0, owner,
              ": the rotary width must be even, and from 2 to d_k = ", head_width, ", but is ",
              width);
  TORCH_CHECK(options.base() > 0 && std::isfinite(options.base()), owner,
              ": the rotary base must be positive and finite, but is ", options.base());
  TORCH_CHECK(
      frequencies.empty() ||
          (2 * std::ssize(frequencies) == width && options.base() == RotaryOptions().base()),
      owner,
      ": rotary frequencies take the place of the base, and there must be one for each of the ",
      width / 2, " pairs, but there are ", frequencies.size(), " and the base is ", options.base());
  TORCH_CHECK(std::ranges::all_of(frequencies, [](double x) { return std::isfinite(x); }), owner,
              ": the rotary frequencies must be finite");
}

void check_rotary(const at::Tensor& x, const RotaryOptions& options) {
  TORCH_CHECK(x.is_floating_point(), "headwise::rotary: x must be a float tensor, but is ",
              x.scalar_type());
  TORCH_CHECK(x.dim() >= 2 && x.dim() <= 4,
              "headwise::rotary: x must be [B,H,L,D], [B,L,D] or [L,D], but got ", x.sym_sizes());
  const std::int64_t width = x.sym_size(-1).guard_int(__FILE__, __LINE__);
  TORCH_CHECK(options.width() || turned_width(width, options) % 2 == 0,
              "headwise::rotary: x must have an even D, but is ", x.sym_sizes());
  check_rotary("headwise::rotary", width, options);
}

void check_positions(const at::Tensor& x, const at::Tensor& positions) {
  const c10::SymIntArrayRef sizes = positions.sym_sizes();
  const c10::SymInt length = x.sym_size(-2);
  TORCH_CHECK(sizes == c10::SymIntArrayRef(length) ||
                  (x.dim() > 2 && sizes == c10::SymIntArrayRef{x.sym_size(0), length}),
              "headwise::rotary: positions must be [L] or [B,L], but got ", sizes, " for x ",
              x.sym_sizes());
  TORCH_CHECK(positions.device() == x.device(),
              "headwise::rotary: positions must be on x's device, ", x.device(), ", but is on ",
              positions.device());
  TORCH_CHECK(!positions.requires_grad(),
              "headwise::rotary: positions are constants, but these require a gradient");
}

}  // namespace headwise::ops

at::Tensor headwise::rotary(const at::Tensor& x, const at::Tensor& positions,
                            const RotaryOptions& options) {
  TORCH_CHECK(x.defined() && positions.defined(),
              "headwise::rotary: x and positions must be defined tensors");
  ops::check_rotary(x, options);
  ops::check_positions(x, positions);
  return ops::rotated(x, ops::rotations_at(x, positions, options));
}
