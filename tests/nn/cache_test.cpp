#include <random>

#include "headwise/headwise.h"
#include "ops/autocast.h"
#include "support/sample.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

class Cache : public OnDevice {
 protected:
  static MultiHeadAttention make(RotaryPairing pairing = RotaryPairing::Adjacent) {
    MultiHeadAttention module(MultiHeadAttentionOptions(16, 4).num_kv_heads(2).d_v(3).rotary(
        RotaryOptions().pairing(pairing)));
    module->to(device());
    return module;
  }
  static AttentionOptions causal() { return options().causal(true); }

 private:
  torch::NoGradGuard no_grad_;
};
HEADWISE_ON_EVERY_BACKEND(Cache);

TEST_P(Cache, EveryChunkingEqualsTheFullPass) {
  constexpr std::int64_t kLength = 8;
  const at::Tensor x = random({3, kLength, 16});
  const at::Tensor real = at::arange(kLength, device()) >= floats({0, 2, 5}).view({3, 1});
  const at::Tensor bias = random({1, 4, kLength, kLength});
  for (const std::optional<std::int64_t> window : {std::optional<std::int64_t>(), {1}, {3}}) {
    MultiHeadAttention module = make(window ? RotaryPairing::Adjacent : RotaryPairing::SplitHalves);
    AttentionOptions call =
        causal().window(window).alibi(random({4})).relative_bias(random({4, 5}));
    const at::Tensor ranges = window_ranges(kLength, 2, 3, device());
    const at::Tensor expected = module(x, call.key_mask(real).bias(bias).key_ranges(ranges));

    for (unsigned cuts = 1U << (kLength - 1); cuts < 1U << kLength; ++cuts) {
      KeyValueCache cache = module->make_cache(KeyValueCacheOptions(3, 2).window(window));
      for (std::int64_t end = 1; end <= kLength; ++end) {
        if ((cuts >> (end - 1) & 1U) == 0) {
          continue;
        }
        const std::int64_t begin = cache.length();
        call.key_mask(begin < 5 ? real.slice(1, begin, end) : at::Tensor());
        call.bias(bias.slice(2, begin, end).slice(3, 0, end))
            .key_ranges(ranges.slice(2, begin, end));
        ASSERT_TRUE(
            close(module(x.slice(1, begin, end), cache, call), expected.slice(1, begin, end)))
            << "cuts " << cuts << ", window " << window.value_or(0);
        ASSERT_LE(cache.capacity(), 2 * window.value_or(kLength));
      }
      EXPECT_TRUE(holds(cache.real_lengths(), {8, 6, 3}));
    }
  }
}

TEST_P(Cache, HoldsSixteenBitsUnderAutocastAndGoesOnWithout) {
  MultiHeadAttention module = make();
  const at::Tensor x = random({2, 6, 16});
  const at::Tensor expected = module(x, causal());
  KeyValueCache cache = module->make_cache({2, 4});
  {
    const ops::AutocastScope autocast(device().type(), at::kBFloat16);
    EXPECT_TRUE(close(module(x.slice(1, 0, 4), cache, causal()), expected.slice(1, 0, 4), 0.03));
    EXPECT_EQ(cache.keys().scalar_type(), at::kBFloat16);
    EXPECT_EQ(cache.values().scalar_type(), at::kBFloat16);
  }
  EXPECT_TRUE(close(module(x.slice(1, 4), cache, causal()), expected.slice(1, 4), 0.03));
  cache.clear();
  EXPECT_TRUE(close(module(x, cache, causal()), expected));
}

TEST_P(Cache, TurnsTokensFarIntoAStreamAsItDidTheFirst) {
  // Only distances matter, so a window of tokens gives the same wherever it lies. With heads this
  // wide, the stream outruns the longest table of rotary turns.
  MultiHeadAttention module(
      MultiHeadAttentionOptions(4, 1).d_k(4096).d_v(1).rotary(RotaryOptions()));
  module->to(device());
  const at::Tensor x = random({1, 100, 4});
  const at::Tensor expected = module(x, causal().window(3)).slice(1, 2);
  KeyValueCache cache = module->make_cache(KeyValueCacheOptions(1, 3).window(3));
  for (int chunk = 0; chunk < 12; ++chunk) {
    EXPECT_TRUE(close(module(x, cache, causal().window(3)).slice(1, 2), expected)) << chunk;
  }
}

TEST_P(Cache, HoldsGroupedHeadsInMemoryAllocatedAhead) {
  MultiHeadAttention module = make();
  KeyValueCache cache = module->make_cache({2, 10});
  module(random({2, 1, 16}), cache, causal());
  const void* memory = cache.keys().data_ptr();
  module(random({2, 9, 16}), cache, causal());
  EXPECT_EQ(cache.keys().data_ptr(), memory);
  EXPECT_EQ(cache.values().sizes(), at::IntArrayRef({2, 2, 10, 3}));
}

TEST_P(Cache, IsUnchangedByARefusedCall) {
  MultiHeadAttention module = make();
  const at::Tensor x = random({1, 4, 16});
  KeyValueCache cache = module->make_cache(KeyValueCacheOptions(1, 4).grow(false));
  module(x.slice(1, 0, 3), cache, causal());
  const at::Tensor next = x.slice(1, 3);
  EXPECT_TRUE(refuses([&] { module(x, cache, causal()); }, {"full", "3 tokens of 4"}));
  EXPECT_TRUE(refuses([&] { module(next, cache, causal().softcap(-1)); }, {"softcap"}));
  EXPECT_TRUE(refuses([&] { module(next, cache, causal().query_offset(0)); }, {"query_offset"}));
  EXPECT_TRUE(refuses([&] { module(random({2, 1, 16}), cache); }, {"batch of 1"}));
  {
    const at::AutoGradMode grad_mode(true);
    EXPECT_TRUE(refuses([&] { module(next, cache, causal()); }, {"NoGradGuard"}));
  }
  EXPECT_TRUE(close(module(next, cache, causal()), module(x, causal()).slice(1, 3)));
}

TEST_P(Cache, WithRoomForItsWindowIsNeverFull) {
  MultiHeadAttention module = make();
  const at::Tensor x = random({1, 30, 16});
  KeyValueCache cache = module->make_cache(KeyValueCacheOptions(1, 4).window(4).grow(false));
  std::vector<at::Tensor> outputs;
  for (const at::Tensor& chunk : x.split(3, 1)) {
    outputs.push_back(module(chunk, cache, causal().window(4)));
  }
  EXPECT_TRUE(close(at::cat(outputs, 1), module(x, causal().window(4))));
  EXPECT_TRUE(refuses([&] { module(x, cache, causal()); }, {"window of 4"}));
}

TEST_P(Cache, CanBeClonedAndCleared) {
  MultiHeadAttention module = make();
  const at::Tensor x = random({1, 4, 16});
  const at::Tensor expected = module(x, causal());
  KeyValueCache cache = module->make_cache({1, 8});
  module(x.slice(1, 0, 2), cache, causal());
  KeyValueCache branch = cache.clone();
  cache.clear();
  module(random({1, 4, 16}), cache, causal());
  EXPECT_TRUE(close(module(x.slice(1, 2), branch, causal()), expected.slice(1, 2)));
  cache.clear();
  EXPECT_TRUE(close(module(x, cache, causal()), expected));
}

/// What a cache has seen, kept whole beside it.
struct History {
  at::Tensor x;     // [B,length,E]
  at::Tensor real;  // [B,length]

  void truncate(const std::vector<std::int64_t>& lengths) {
    const std::int64_t longest = std::ranges::max(lengths);
    const History old = *this;
    *this = {at::zeros_like(x.slice(1, 0, longest)), at::zeros_like(real.slice(1, 0, longest))};
    for (std::int64_t b = 0; b < std::ssize(lengths); ++b) {
      x[b].slice(0, longest - lengths[b]).copy_(old.x[b].slice(0, 0, lengths[b]));
      real[b].slice(0, longest - lengths[b]).copy_(old.real[b].slice(0, 0, lengths[b]));
    }
  }
};

/// Rolls both back to the same random lengths, or finds the cache unchanged by its refusal.
void truncate_at_random(KeyValueCache& cache, History& seen, std::mt19937& random, bool each_row) {
  const std::int64_t length = cache.length();
  std::vector<std::int64_t> lengths(seen.x.size(0));
  const auto draw = [&] {
    return random() % 7 == 0 ? 0 : std::max<std::int64_t>(length - random() % 4, 0);
  };
  each_row ? void(std::ranges::generate(lengths, draw)) : void(std::ranges::fill(lengths, draw()));
  const std::int64_t forgotten = length - cache.keys().size(2);
  const auto is_lost = [&](std::int64_t n) {
    return n > 0 &&
           std::max<std::int64_t>(n + 1 - cache.options().window().value_or(1000), 0) < forgotten;
  };
  const auto truncate = [&] {
    each_row ? cache.truncate(at::tensor(lengths)) : cache.truncate(lengths[0]);
  };
  if (std::ranges::any_of(lengths, is_lost)) {
    EXPECT_TRUE(refuses(truncate, {"has forgotten"}));
  } else {
    truncate();
    seen.truncate(lengths);
  }
}

TEST_P(Cache, AnyAppendsSelectionsAndTruncationsEqualTheFullPass) {
  for (const unsigned seed : sampled_seeds(60)) {
    std::mt19937 dice(seed);
    torch::manual_seed(seed);
    const auto draw = [&](std::int64_t least, std::int64_t most) {
      return std::uniform_int_distribution(least, most)(dice);
    };
    const auto window = seed % 3 == 0 ? std::nullopt : std::optional(draw(1, 6));
    MultiHeadAttention module = make(static_cast<RotaryPairing>(draw(0, 1)));
    AttentionOptions call = causal().window(window).alibi(random({4}).abs());
    KeyValueCache cache = module->make_cache(KeyValueCacheOptions(3, draw(1, 9)).window(window));
    History seen{random({3, 0, 16}), random({3, 0}) > 0};
    for (int step = 0; step < 30; ++step) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", step " << step);
      if (const std::int64_t action = draw(0, 5); action == 0) {
        const at::Tensor rows = at::randint(seen.x.size(0), {draw(1, 4)}, at::kLong).to(device());
        cache.select(rows);
        seen = {seen.x.index_select(0, rows), seen.real.index_select(0, rows)};
      } else if (action < 3) {
        truncate_at_random(cache, seen, dice, /*each_row=*/action == 2);
      } else {
        const at::Tensor x = random({seen.x.size(0), draw(1, 5), 16});
        const bool is_padded = draw(0, 2) == 0;
        const at::Tensor real = x.select(2, 0) > (is_padded ? -0.5 : -kInfinity);
        seen = {at::cat({seen.x, x}, 1), at::cat({seen.real, real}, 1)};
        const at::Tensor expected = module(seen.x, call.key_mask(seen.real)).slice(1, -x.size(1));
        ASSERT_TRUE(
            close(module(x, cache, call.key_mask(is_padded ? real : at::Tensor())), expected));
      }
      ASSERT_EQ(cache.length(), seen.x.size(1));
      ASSERT_TRUE(cache.real_lengths().equal(seen.real.sum(1)));
    }
  }
}

TEST_P(Cache, CanAlwaysTakeBackHalfAWindow) {
  MultiHeadAttention module = make();
  for (const std::int64_t chunk : {1, 3, 30}) {
    KeyValueCache cache = module->make_cache(KeyValueCacheOptions(1, 2).window(8));
    while (cache.length() < 60) {
      module(random({1, chunk, 16}), cache, causal().window(8));
      EXPECT_NO_THROW(cache.clone().truncate(std::max<std::int64_t>(cache.length() - 4, 0)));
    }
  }
}

TEST_P(Cache, RefusesRowsAndLengthsThatItDoesNotHave) {
  MultiHeadAttention module = make();
  KeyValueCache cache = module->make_cache({2, 4});
  module(random({2, 3, 16}), cache, causal());
  EXPECT_TRUE(refuses([&] { cache.select(at::tensor({0, 2})); }, {"rows are 0 to 1", "row 2"}));
  EXPECT_TRUE(refuses([&] { cache.select(at::tensor({-1})); }, {"row -1"}));
  EXPECT_TRUE(refuses([&] { cache.select(flags({1, 0})); }, {"integer"}));
  EXPECT_TRUE(refuses([&] { cache.truncate(4); }, {"has 3 tokens", "to 4"}));
  EXPECT_TRUE(refuses([&] { cache.truncate(at::tensor({1, -1})); }, {"to -1"}));
  EXPECT_TRUE(refuses([&] { cache.truncate(at::tensor({1})); }, {"batch of 2", "1 lengths"}));
  EXPECT_TRUE(holds(cache.real_lengths(), {3, 3}));
}

}  // namespace
}  // namespace headwise::test
