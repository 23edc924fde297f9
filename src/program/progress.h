#pragma once

#include "experiments/training.h"

namespace headwise::program {

/// Says how the run is set up, and trains to the last step: with a bar on a terminal, and elsewhere
/// a plain line every few seconds. After a signal it says so, with `advice`, and throws the exit
/// status.
void train_with_progress(Trainer& trainer, const experiments::Training& training,
                         const char* advice);

/// Every few seconds it prints the share that is done on standard error, before `what`. Quick work
/// prints nothing.
OnProgress occasional_progress(const char* what);

}  // namespace headwise::program
