#include "program/training_flags.h"

#include <iostream>

#include "experiments/stored_run.h"
#include "os/process.h"
#include "program/commands.h"
#include "program/kept_flags.h"
#include "program/progress.h"
#include "train/ranks/launch.h"

namespace headwise::program {

CLI::Option* add_settings(CLI::App& parser, const std::string& name,
                          experiments::Settings& settings, const std::string& help) {
  const auto add = [name, &settings](const std::vector<std::string>& all) {
    for (const std::string& each : all) {
      const std::size_t equals = each.find('=');
      TORCH_CHECK(equals != std::string::npos, name, " takes KEY=VALUE, but got '", each, "'");
      settings.emplace_back(each.substr(0, equals), each.substr(equals + 1));
    }
  };
  return parser.add_option_function<std::vector<std::string>>(name, add, help);
}

void TrainingFlags::declare(CLI::App& parser, const std::string& help_for_out) {
  parser.add_option("recipe", request_.recipe,
                    "A JSON file, or the name of one in models/; --init and --resume need none");
  parser.add_option("--out", directory_, help_for_out)->type_name("DIR")->required();
  parser.add_flag("--resume", request_.run.resume, "Continues the run in DIR, if there is one");
  declare_shared(parser);
}

void TrainingFlags::declare_to_resume(CLI::App& parser) {
  parser.add_option("run", directory_, "A directory from train")->required();
  request_.run.resume = true;
  declare_shared(parser);
}

void TrainingFlags::recall() { recall_flags(*parser_, directory_); }

void TrainingFlags::declare_shared(CLI::App& parser) {
  parser_ = &parser;
  parser
      .add_option("--init", request_.base,
                  "Starts from this model, trained here or from Hugging Face")
      ->type_name("DIR");
  add_data_flags(parser, request_.data);
  add_settings(parser, "--set", request_.settings, "Overrides any field of the recipe")
      ->type_name("KEY=VALUE");
  for (const std::string field : {"steps", "seed", "attention"}) {
    const auto set = [this, field](const std::string& value) {
      request_.settings.emplace_back(field, value);
    };
    parser.add_option_function<std::string>("--" + field, set, "Short for --set " + field + "=...")
        ->type_name(field == "attention" ? "fused|per-head" : "N");
  }
  add_count(parser, "--save-every", request_.run.save_every,
            "Steps between checkpoints; 0 for none", 0);
  add_count(parser, "--snapshot-every", request_.run.snapshot_every,
            "Steps between copies of the model in snapshots/; 0 for none", 0);
  machine_.declare(parser);
  add_backend(parser, request_.backend);
  parser
      .add_option("--dtype", type_,
                  "auto is float32 on a CPU, bfloat16 from Ampere on, and else float16")
      ->check(CLI::IsMember({"auto", "float32", "bfloat16", "float16"}))
      ->capture_default_str();
  add_switch(
      parser, "cuda-graph", request_.cuda_graph,
      "Insists on replaying the step as a CUDA graph, or forbids it; by default a GPU tries to");
}

experiments::TrainingRequest TrainingFlags::request() const {
  experiments::TrainingRequest request = request_;
  request.shipped =
      read_symlink(os::own_program()).parent_path().parent_path() / "share/headwise/models";
  request.run.directory = directory_;
  request.run.notes[experiments::kFlagsNote] = flags_to_keep(*parser_);
  request.device = machine_.apply();
  request.type = type_ == "auto" ? std::nullopt : std::optional(train::kTypes.at(type_));
  request.say = say_on(std::cout);
  request.tune = [device = request.device] { tune_if_new(device); };
  request.on_scoring = [show = occasional_progress("of the held-out data scored"),
                        prints = train::Launch::from_environment().rank == 0](double done) {
    if (prints) {
      show(done);
    }
    if (done < 1 && os::stop_signal() != 0) {
      throw StopTraining();
    }
  };
  return request;
}

}  // namespace headwise::program
