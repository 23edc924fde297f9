// Labels that differ only in letter case, blanks, a final full stop, or how a number is written.
#pragma once

#include "tasks/rows/table.h"

namespace headwise::tasks {

enum class AlikeLabels : std::uint8_t { Refused, Merged, Kept };

/// Merging gives each label the spelling of the first like it, which is looked for in `known`
/// before the table. Refusing names the first two.
Table with_labels_settled(Table table, AlikeLabels alike,
                          const std::vector<std::string>& known = {});

}  // namespace headwise::tasks
