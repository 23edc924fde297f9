#include <ATen/ATen.h>

#include "headwise/model/sampling.h"
#include "model/fused_form.h"
#include "nn/evaluation_mode.h"

namespace headwise {
namespace {

using Integers = std::vector<std::int64_t>;

struct Beam {
  Integers written;
  double log_chance = 0;
  std::int64_t row = 0;  // of the cache that it continues

  double score() const { return log_chance / static_cast<double>(written.size()); }
};

/// One prompt's beams.
struct Search {
  std::vector<Beam> running{Beam()};
  std::vector<Beam> ended;  // the best first

  /// Gives each running beam one more token. Their `log_chances` [beams,V] are the cache's rows
  /// from `first_row` on.
  void advance(const at::Tensor& log_chances, std::int64_t first_row, const BeamOptions& options) {
    std::vector<double> so_far(running.size());
    std::ranges::transform(running, so_far.begin(), &Beam::log_chance);
    const at::Tensor totals = (log_chances + at::tensor(so_far).unsqueeze(1)).flatten();
    const std::int64_t enough = options.beams * (1 + std::ssize(options.end_tokens));
    const auto [best, places] = totals.topk(std::min(enough, totals.numel()));
    const std::vector<Beam> parents = std::exchange(running, {});
    for (std::int64_t rank = 0; rank < best.numel() && std::ssize(running) < options.beams;
         ++rank) {
      const auto [parent, token] = std::div(places[rank].item<std::int64_t>(), log_chances.size(1));
      Beam beam{parents[parent].written, best[rank].item<double>(), first_row + parent};
      beam.written.push_back(token);
      if (std::ssize(beam.written) < options.tokens &&
          std::ranges::count(options.end_tokens, token) == 0) {
        running.push_back(std::move(beam));
      } else if (rank < options.beams) {
        ended.push_back(std::move(beam));
      }
    }
    std::ranges::stable_sort(ended, std::greater(), &Beam::score);
    if (std::ssize(ended) >= options.beams && !running.empty() &&
        running.front().score() <= ended[options.beams - 1].score()) {
      running.clear();
    }
  }
};

/// The last `most` tokens of each row as [B,L], padded on the left; and any key mask that needs.
std::array<at::Tensor, 2> padded(const std::vector<Integers>& rows, std::int64_t most,
                                 at::Device device) {
  const std::int64_t length =
      std::min(std::ssize(std::ranges::max(rows, {}, &Integers::size)), most);
  const at::Tensor tokens = at::zeros({std::ssize(rows), length}, at::kLong);
  const at::Tensor real = at::zeros_like(tokens, at::kBool);
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    const std::int64_t count = std::min(std::ssize(rows[i]), length);
    tokens[i].slice(0, -count).copy_(at::tensor(rows[i]).slice(0, -count));
    real[i].slice(0, -count).fill_(true);
  }
  return {tokens.to(device), real.all().item<bool>() ? at::Tensor() : real.to(device)};
}

}  // namespace

std::vector<Integers> beam_search(Transformer model, const std::vector<Integers>& prompts,
                                  const BeamOptions& options) {
  constexpr std::int64_t kMostBeams = 1024;
  TORCH_CHECK(options.beams >= 1 && options.beams <= kMostBeams, "beams must be from 1 to ",
              kMostBeams, ", but is ", options.beams);
  TORCH_CHECK(options.tokens >= 0, "the number of tokens must be 0 or more, but is ",
              options.tokens);
  TORCH_CHECK(std::ranges::none_of(prompts, &Integers::empty),
              "each prompt must hold at least one token");
  model = model::in_fused_form(model);
  const nn::EvaluationMode evaluating(*model);
  const at::Device device = model->device();
  const std::int64_t context = model->options.context;
  const bool answers = model->options.head == Head::Decoder;
  BeamOptions limits = options;
  limits.tokens = answers ? std::min(options.tokens, context - 1) : options.tokens;
  if (prompts.empty() || limits.tokens == 0) {
    return std::vector<Integers>(prompts.size());
  }

  std::array fresh = padded(prompts, answers ? INT64_MAX : context, device);
  TransformerImpl::Cache cache = answers ? model->cache_for_answer(fresh[0], fresh[1])
                                         : model->make_cache(std::ssize(prompts), fresh[0].size(1));
  fresh = answers ? padded(std::vector<Integers>(prompts.size(), {0}), 1, device) : fresh;
  std::vector<Search> searches(prompts.size());
  while (true) {
    const at::Tensor logits =
        model->next_logits(fresh[0], cache, fresh[1]).to(at::kCPU, at::kDouble);
    TORCH_CHECK(logits.amax(1).isfinite().all().item<bool>(), "the model's logits are not finite");
    const at::Tensor log_chances = logits.log_softmax(1);
    Integers rows;
    std::vector<Integers> texts;
    for (std::int64_t i = 0, row = 0; i < std::ssize(searches); ++i) {
      if (const std::int64_t count = std::ssize(searches[i].running); count > 0) {
        searches[i].advance(log_chances.narrow(0, row, count), row, limits);
        row += count;
      }
      for (const Beam& beam : searches[i].running) {
        rows.push_back(beam.row);
        std::ranges::copy(beam.written, std::back_inserter(texts.emplace_back(prompts[i])));
      }
    }
    if (rows.empty()) {
      break;
    }
    const bool is_full = cache.length() == context;
    if (is_full) {
      cache.truncate(0);
    }
    cache.select(at::tensor(rows));
    fresh = padded(texts, is_full ? (context + 1) / 2 : 1, device);
  }
  std::vector<Integers> best(searches.size());
  std::ranges::transform(searches, best.begin(),
                         [](const Search& each) { return each.ended.front().written; });
  return best;
}

}  // namespace headwise
