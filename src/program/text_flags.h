// From `--text` to a corpus.
#pragma once

#include <ostream>

#include "headwise/text/corpus.h"

namespace headwise::program {

/// Leaves out what belongs to the run in `own_folder` or to any other. Where there is a folder or
/// more than one file, it says on `report` what it read. A run whose text has the `stored`
/// fingerprint may have taken what a folder no longer gives, and then gets that again.
Corpus read_texts(const std::vector<std::string>& texts, const std::string& encoding,
                  const std::filesystem::path& own_folder, std::ostream& report,
                  const std::string& stored = "");

}  // namespace headwise::program
