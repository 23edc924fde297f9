// A trainer at the terminal: notes before it starts, progress, and stopping on a signal.
#pragma once

#include "program/training_flags.h"

namespace headwise::program {

/// The device, the type, the backend and any graph, and the model's sizes.
void print_start(const Trainer& trainer, const Training& training);

/// Trains to the last step. After a signal it says so, with `advice`, and throws the exit status.
void run_training(Trainer& trainer, const Training& training, const char* advice);

}  // namespace headwise::program
