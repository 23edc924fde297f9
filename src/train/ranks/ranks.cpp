#include "train/ranks/ranks.h"

#include <ATen/ATen.h>
#include <c10/util/hash.h>
#include <torch/utils.h>

#include <numeric>
#include <set>
#include <span>

#include "headwise/train/trainer.h"
#include "io/json.h"

namespace headwise::train {
namespace {

/// Large enough that a message's fixed cost is slight, and small beside a large model.
constexpr std::size_t kBufferBytes = 32 << 20;

enum class Exchange : std::uint8_t { Stop, Sum, Broadcast, Gradients, Gather };

/// What an exchange throws on the ranks that hear of a stop, and so need not announce it.
struct StoppedElsewhere : StopTraining {};

std::size_t subject_of(Exchange exchange, const std::vector<at::Tensor>& tensors = {}) {
  std::size_t hash = c10::get_hash(exchange);
  for (const at::Tensor& tensor : tensors) {
    hash = c10::get_hash(hash, tensor.sizes(), tensor.scalar_type(), tensor.is_cpu());
  }
  return hash;
}

/// Calls `exchange` on a few flat copies of the tensors, and then `take` with each tensor's index
/// and its part of the result.
void in_buffers(const std::vector<at::Tensor>& tensors,
                const std::function<void(const at::Tensor&)>& exchange,
                const std::function<void(std::size_t, const at::Tensor&)>& take) {
  const torch::NoGradGuard no_grad;
  struct Buffer {
    std::vector<at::Tensor> parts;
    std::vector<std::size_t> indices;
    std::size_t bytes = 0;
  };
  std::vector<Buffer> buffers;
  std::set<const c10::TensorImpl*> seen;  // a tied weight comes twice
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    if (!tensor.defined() || !seen.insert(tensor.unsafeGetTensorImpl()).second) {
      continue;
    }
    TORCH_CHECK(!tensor.is_sparse(), "ranks cannot exchange sparse tensors or gradients");
    const auto found = std::ranges::find_if(buffers, [&](const Buffer& buffer) {
      return buffer.bytes < kBufferBytes && buffer.parts[0].dtype() == tensor.dtype() &&
             buffer.parts[0].device() == tensor.device();
    });
    Buffer& buffer = found == buffers.end() ? buffers.emplace_back() : *found;
    buffer.parts.push_back(tensor);
    buffer.indices.push_back(i);
    buffer.bytes += tensor.nbytes();
  }
  for (const Buffer& buffer : buffers) {
    const at::Tensor flat = at::flatten_dense_tensors(buffer.parts);
    exchange(flat);
    for (std::int64_t start = 0; const std::size_t i : buffer.indices) {
      take(i, flat.narrow(0, start, tensors[i].numel()).view_as(tensors[i]));
      start += tensors[i].numel();
    }
  }
}

auto copying_into(const std::vector<at::Tensor>& tensors) {
  return [&tensors](std::size_t i, const at::Tensor& result) { tensors[i].copy_(result); };
}

}  // namespace

std::shared_ptr<Ranks> Ranks::joined() {
  const Launch launch = Launch::from_environment();
  if (!launch.is_under_torchrun) {
    return std::make_shared<Ranks>(launch);
  }
  static std::weak_ptr<Ranks> in_use;
  std::shared_ptr<Ranks> ranks = in_use.expired() ? std::make_shared<Ranks>(launch) : in_use.lock();
  in_use = ranks;
  return ranks;
}

Ranks::Ranks(const Launch& launch)
    : rank_(launch.rank),
      count_(launch.count),
      transport_(launch.is_under_torchrun ? connect_ranks(launch) : nullptr) {}

void Ranks::sum(const std::vector<at::Tensor>& tensors) {
  if (transport_) {
    roll_call(subject_of(Exchange::Sum, tensors));
    in_buffers(
        tensors, [&](const at::Tensor& flat) { transport_->sum(flat); }, copying_into(tensors));
  }
}

void Ranks::broadcast(const std::vector<at::Tensor>& tensors) {
  if (transport_) {
    roll_call(subject_of(Exchange::Broadcast, tensors));
    in_buffers(
        tensors, [&](const at::Tensor& flat) { transport_->broadcast(flat); },
        copying_into(tensors));
  }
}

void Ranks::sum_gradients(const torch::nn::Module& model, const at::Tensor& loss, double scale) {
  if (!transport_) {
    return;
  }
  const std::vector<at::Tensor> parameters = model.parameters();
  std::vector<std::int64_t> holders(parameters.size());  // of each gradient
  std::ranges::transform(parameters, holders.begin(),
                         [](const at::Tensor& x) { return x.grad().defined() ? 1 : 0; });
  const std::vector<std::int64_t> patterns =
      roll_call(subject_of(Exchange::Gradients, parameters), c10::get_hash(holders));
  if (std::ranges::count(patterns, patterns[0]) != count_) {
    transport_->sum(at::from_blob(holders.data(), std::ssize(holders), at::kLong));
  }
  std::vector<at::Tensor> sent;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    at::Tensor& gradient = parameters[i].mutable_grad();
    if (holders[i] > 0 && !gradient.defined()) {
      gradient = at::zeros_like(parameters[i]);
    }
    sent.push_back(gradient);
  }
  sent.push_back(loss);
  in_buffers(
      sent, [&](const at::Tensor& flat) { transport_->sum(scale == 1 ? flat : flat.mul_(scale)); },
      [&](std::size_t i, const at::Tensor& total) {
        if (i < parameters.size()) {
          parameters[i].mutable_grad() = total.detach();  // which saves a copy
        } else {
          loss.copy_(total);
        }
      });
}

std::vector<std::string> Ranks::gather(const std::string& text) {
  if (!transport_) {
    return {text};
  }
  const std::vector<std::int64_t> sizes = roll_call(subject_of(Exchange::Gather), text.size());
  const at::Tensor all = at::zeros(std::reduce(sizes.begin(), sizes.end()), at::kByte);
  const std::vector<at::Tensor> parts = all.split_with_sizes(sizes);
  std::ranges::copy(text, static_cast<char*>(parts[rank_].data_ptr()));
  transport_->sum(all);
  std::vector<std::string> texts(parts.size());
  std::ranges::transform(parts, texts.begin(), [](const at::Tensor& part) {
    return std::string(static_cast<const char*>(part.data_ptr()), part.numel());
  });
  return texts;
}

void Ranks::check_same(const std::map<std::string, std::string>& facts) {
  const std::vector<std::string> all = gather(io::Json(facts).dump());
  const io::Json first = io::Json::parse(all[0]);
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    const io::Json other = io::Json::parse(all[rank]);
    io::Json either = first;
    either.update(other);
    std::vector<std::string> differences;
    for (const auto& fact : either.items()) {
      const std::string theirs = other.value(fact.key(), "absent");
      if (const std::string wanted = first.value(fact.key(), "absent"); theirs != wanted) {
        differences.push_back(c10::str(fact.key(), " is ", theirs, " instead of ", wanted));
      }
    }
    TORCH_CHECK(differences.empty(), "rank ", rank,
                " has another run than rank 0: ", c10::Join("; ", differences));
  }
}

void Ranks::announce_stop() {
  if (transport_) {
    roll_call(subject_of(Exchange::Stop));
  }
}

bool Ranks::unless_stopped(const std::function<void()>& work) {
  try {
    work();
  } catch (const StoppedElsewhere&) {
    return false;
  } catch (const StopTraining&) {
    announce_stop();
    return false;
  }
  return true;
}

std::vector<std::int64_t> Ranks::roll_call(std::size_t subject, std::size_t detail) {
  const at::Tensor answers = at::zeros({2, count_}, at::kLong);
  const std::span subjects(answers.data_ptr<std::int64_t>(), count_);
  const std::span details(subjects.data() + count_, count_);
  subjects[rank_] = static_cast<std::int64_t>(subject);
  details[rank_] = static_cast<std::int64_t>(detail);
  transport_->sum(answers);

  const auto stop = static_cast<std::int64_t>(subject_of(Exchange::Stop));
  if (subjects[rank_] == stop) {
    return {};
  }
  if (std::ranges::count(subjects, stop) > 0) {
    throw StoppedElsewhere();
  }
  for (std::int64_t rank = 1; rank < count_; ++rank) {
    TORCH_CHECK(subjects[rank] == subjects[0], "rank ", rank, " is out of step with rank 0: it ",
                "makes another call, or has tensors of other sizes, types or kinds of device");
  }
  return {details.begin(), details.end()};
}

}  // namespace headwise::train
