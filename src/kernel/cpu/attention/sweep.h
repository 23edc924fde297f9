// The visible tiles of a panel, block by block.
#pragma once

#include <span>
#include <vector>

#include "kernel/cpu/attention/range_tiles.h"

namespace headwise::kernel {

/// The tiles within one block of keys, and the least rectangle around them.
struct Block : Tile {
  Range tiles;
  std::int64_t scores = 0;
};

/// One object serves many panels in turn, so that it keeps its memory.
class Sweep {
 public:
  /// Lists what the panel sees of its share of the blocks.
  void plan(const Panel& panel, const RangeTiles& ranges, Share share = {});

  const std::vector<Block>& blocks() const { return blocks_; }
  std::span<const Tile> tiles_of(const Block& block) const {
    return std::span(tiles_).subspan(block.tiles.begin, block.tiles.size());
  }

 private:
  void add_visible(const Panel& panel, const RangeTiles& ranges, Range rows, Range keys);
  void add_unless_hidden(const Panel& panel, const Tile& tile);

  std::vector<Tile> tiles_;
  std::vector<Block> blocks_;
};

}  // namespace headwise::kernel
