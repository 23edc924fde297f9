// A call cut into blocks of queries, each over just the keys that it can see. Work that takes
// memory for every score then takes it for one block at a time.
#pragma once

#include <vector>

#include "ops/attention/call.h"

namespace headwise::ops {

struct Block {
  Range queries;
  Range keys;
};

/// The blocks that see any key, or all if the call gives the log-sum-exp.
std::vector<Block> blocks_of(const Call& call, std::int64_t block_queries);

inline at::Tensor rows_of(const at::Tensor& x, Range queries) {
  return x.slice(2, queries.begin, queries.end);
}

/// `reference_tangent`, in memory linear in the length.
at::Tensor tangent_in_blocks(const Call& call, const Trainables& tangents);

}  // namespace headwise::ops
