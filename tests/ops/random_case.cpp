#include "ops/random_case.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include <map>

namespace headwise::test {

RandomCase::RandomCase(unsigned seed, at::Device device, std::int64_t longest, at::ScalarType type)
    : random_(seed), device_(device) {
  torch::manual_seed(seed);
  Sizes n{.batch = draw(1, 2), .kv_heads = draw(1, 2)};
  n.heads = n.kv_heads * draw(1, 3);
  n.queries = one_in(5) ? draw(1, 3) : draw(1, longest);
  n.keys = one_in(2) ? n.queries : draw(1, longest);
  n.key_width = one_in(3) ? 16 : draw(1, std::min<std::int64_t>(longest, 40));
  n.value_width = one_in(2) ? n.key_width : draw(1, std::min<std::int64_t>(longest, 40));
  draw_inputs(n, type);
  options.causal(one_in(2));
  if (!one_in(4)) {
    draw_options(n, type);
  }
}

RandomCase::RandomCase(const Sizes& sizes, at::Device device, at::ScalarType type)
    : random_(sizes.queries + sizes.keys), device_(device) {
  draw_inputs(sizes, type);
}

std::int64_t RandomCase::draw(std::int64_t least, std::int64_t most) {
  return std::uniform_int_distribution<std::int64_t>(least, most)(random_);
}

/// Normal values, with two dimensions swapped in memory, or with gaps.
at::Tensor RandomCase::strided(std::vector<std::int64_t> sizes, at::ScalarType type) {
  const std::int64_t width = sizes[3];
  const std::int64_t first = draw(0, 3);
  const std::int64_t second = draw(0, 2);
  const std::int64_t step = one_in(6) ? 2 : 1;
  const std::int64_t start = one_in(6) ? 1 : 0;
  sizes[3] = start + width * step;
  std::swap(sizes[first], sizes[second]);
  return at::randn(sizes).to(device_, type).transpose(first, second).slice(3, start, {}, step);
}

void RandomCase::draw_inputs(const Sizes& n, at::ScalarType type) {
  q = strided({n.batch, n.heads, n.queries, n.key_width}, type).requires_grad_();
  k = strided({n.batch, n.kv_heads, n.keys, n.key_width}, type).requires_grad_();
  v = strided({n.batch, n.kv_heads, n.keys, n.value_width}, type).requires_grad_();
  grad_out = strided({n.batch, n.heads, n.queries, n.value_width}, type);
}

void RandomCase::draw_options(const Sizes& n, at::ScalarType type) {
  const auto or_one = [&](std::int64_t size, int odds = 2) { return one_in(odds) ? 1 : size; };
  const auto like_scores = [&] {
    return strided({or_one(n.batch), or_one(n.heads), or_one(n.queries, 5), or_one(n.keys, 8)},
                   one_in(2) ? type : at::promote_types(type, at::kFloat));
  };
  const auto uniform = [&](at::IntArrayRef sizes) { return at::rand(sizes).to(device_); };
  const std::vector<std::function<void()>> choices{
      [&] { options.scale(-0.2); },
      [&] { options.query_offset(draw(-n.queries, n.keys)); },
      [&] { options.window(draw(1, n.keys)); },
      [&] { options.mask(like_scores() > -0.5); },
      [&] { options.key_mask(uniform({n.batch, n.keys}) > 0.3); },
      [&] { options.bias(like_scores().requires_grad_(!one_in(3))); },
      [&] { options.alibi(uniform({n.heads}) / 20); },
      [&] { options.softcap(1.5); },
      [&] { options.sinks((uniform({n.heads}) * 4).to(type).requires_grad_()); },
      [&] { options.dropout(0.3); },
      [&] {
        const auto numbers = [&](std::int64_t length) {
          return (uniform({n.batch, length}) * length < 4).cumsum(1) % 3;
        };
        options.segments(numbers(n.keys));
        if (n.queries != n.keys || one_in(2)) {
          options.query_segments(numbers(n.queries));
        }
      },
      [&] {
        const at::Tensor edges =
            uniform({or_one(n.batch), or_one(n.heads), or_one(n.queries), draw(1, 3), 2});
        const at::Tensor slide = at::arange(n.queries, device_).view({-1, 1, 1}) * draw(0, 1);
        options.key_ranges(
            ((edges * 1.5 - 0.5) * n.keys + slide).to(one_in(2) ? at::kLong : at::kInt));
      },
      [&] {
        const at::Tensor table = uniform({2 * draw(0, one_in(2) ? 4 : n.keys) + 1, n.heads}) * 3;
        options.relative_bias(table.to(type).t().requires_grad_(!one_in(3)));
      }};
  for (const auto& choose : choices) {
    if (one_in(4)) {
      choose();
    }
  }
}

std::vector<at::Tensor> RandomCase::trainables() const {
  std::vector<at::Tensor> all{q, k, v, options.bias(), options.sinks(), options.relative_bias()};
  std::erase_if(all, [](const at::Tensor& x) { return !x.defined() || !x.requires_grad(); });
  return all;
}

at::Tensor RandomCase::run(const Attend& attend) const {
  torch::manual_seed(7);
  return attend(q, k, v, options);
}

void RandomCase::check(const Attend& attend) const {
  RandomCase exact = *this;
  for (at::Tensor* x : {&exact.q, &exact.k, &exact.v, &exact.options.bias(), &exact.options.sinks(),
                        &exact.options.relative_bias()}) {
    if (x->defined()) {
      *x = x->detach().to(at::kDouble).requires_grad_(x->requires_grad());
    }
  }
  exact.options.backend(Backend::Reference);
  const auto expected = with_gradients(exact.run(attend), grad_out, exact.trainables());
  const auto actual = with_gradients(run(attend), grad_out, trainables());
  ASSERT_EQ(actual[0].scalar_type(), q.scalar_type());

  // In float32 the error is that of long sums; in 16 bits, of rounding what is stored.
  const std::map<at::ScalarType, double> units{
      {at::kFloat, 64 * 0x1p-23}, {at::kHalf, 4 * 0x1p-10}, {at::kBFloat16, 4 * 0x1p-7}};
  const double unit = units.at(q.scalar_type());
  const auto rows = [](const at::Tensor& x) {
    return static_cast<double>(x.numel()) / static_cast<double>(x.size(-1));
  };
  for (std::size_t i = 0; i < expected.size(); ++i) {
    // A gradient can be a sum over many queries whose terms cancel.
    const double size = std::max(
        {expected[i].abs().max().item<double>(), std::sqrt(rows(q) / rows(expected[i])), 1.0});
    EXPECT_TRUE(close(actual[i], expected[i], unit * size))
        << c10::str("result ", i, " for ", q.scalar_type(), " q ", q.sizes(), ", v ", v.sizes());
  }
}

at::Tensor attention_and_lse(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                             const AttentionOptions& options) {
  const auto [output, lse] = attention_with_lse(q, k, v, options);
  return (output + lse.masked_fill(lse.isneginf(), 1).sin().unsqueeze(-1)).to(output.dtype());
}

namespace {

at::Tensor tangent_of(const RandomCase::Attend& attend, const at::Tensor& q, const at::Tensor& k,
                      const at::Tensor& v, AttentionOptions& options) {
  const auto level = static_cast<std::int64_t>(torch::autograd::forward_ad::enter_dual_level());
  const auto leave =
      c10::make_scope_exit([&] { torch::autograd::forward_ad::exit_dual_level(level); });
  const auto dual = [&](const at::Tensor& x) {
    return x.defined() ? at::_make_dual(x.contiguous(), x.cos(), level) : x;
  };
  options.bias(dual(options.bias()))
      .sinks(dual(options.sinks()))
      .relative_bias(dual(options.relative_bias()));
  return std::get<1>(at::_unpack_dual(attend(dual(q), dual(k), dual(v), options), level));
}

}  // namespace

at::Tensor tangent_of_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                AttentionOptions options) {
  return tangent_of(attention, q, k, v, options);
}

at::Tensor tangent_with_lse(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                            AttentionOptions options) {
  return tangent_of(attention_and_lse, q, k, v, options);
}

}  // namespace headwise::test
