#include "data/token_buffer.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>

namespace headwise::data {
namespace {

/// Calls `action` with `memory` as a pointer to the integer type that `type` names.
template <class Action>
void as_integers(void* memory, at::ScalarType type, const Action& action) {
  if (type == at::kByte) {
    action(static_cast<std::uint8_t*>(memory));
  } else if (type == at::kShort) {
    action(static_cast<std::int16_t*>(memory));
  } else {
    action(static_cast<std::int32_t*>(memory));
  }
}

at::ScalarType narrowest_type(std::int64_t vocabulary_size) {
  if (vocabulary_size <= UINT8_MAX + 1) {
    return at::kByte;
  }
  return vocabulary_size <= INT16_MAX + 1 ? at::kShort : at::kInt;
}

}  // namespace

void TokenBuffer::append(std::span<const std::int64_t> tokens, std::int64_t vocabulary_size) {
  const at::ScalarType type = narrowest_type(vocabulary_size);
  reserve((size_ + tokens.size()) * at::elementSize(type));
  as_integers(memory_.get(), type, [&]<class Wide>(Wide* wide) {
    if (type != type_) {
      as_integers(memory_.get(), type_, [&](const auto* narrow) {
        for (std::size_t i = size_; i-- > 0;) {  // from the end, since the two overlap
          const auto token = static_cast<Wide>(narrow[i]);
          std::memcpy(wide + i, &token, sizeof(token));
        }
      });
    }
    std::ranges::copy(tokens, wide + size_);
  });
  type_ = type;
  size_ += tokens.size();
}

void TokenBuffer::renumber(const std::vector<std::int64_t>& numbers) {
  as_integers(memory_.get(), type_, [&]<class Token>(Token* tokens) {
    std::transform(tokens, tokens + size_, tokens,
                   [&](Token token) { return static_cast<Token>(numbers[token]); });
  });
}

at::Tensor TokenBuffer::finish() && {
  return at::from_blob(memory_.release(), {size()}, Free(), type_);
}

/// realloc moves large blocks by remapping them, and untouched pages take no memory.
void TokenBuffer::reserve(std::size_t bytes) {
  if (bytes <= capacity_bytes_) {
    return;
  }
  void* old = memory_.release();
  void* grown = std::realloc(old, 2 * bytes);
  memory_.reset(grown != nullptr ? grown : old);
  TORCH_CHECK(grown != nullptr, "the text does not fit in memory");
  capacity_bytes_ = 2 * bytes;
}

}  // namespace headwise::data
