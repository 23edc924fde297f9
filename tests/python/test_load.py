"""`headwise.load`, against the C++ model and the program."""

import copy
import dataclasses
import pickle
import random
import shutil
import sys

import pytest
from conftest import ROOT, probe, run
from conftest import headwise as program

torch = pytest.importorskip("torch")
import headwise  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from test_pretrained import GPT2, PROMPT, folder_of  # noqa: E402
from test_transforms import assert_close  # noqa: E402

FIELDS = {
    "context": [24, 31],
    "layers": [1, 2],
    "heads": [1, 2, 3, 6],
    "width": [12, 24],
    "head_width": [0, 4, 10],
    "kv_heads": [0, 1],
    "window": [0, 3],
    "causal": ["true", "false"],
    "positions": ["learned", "sinusoidal", "rotary", "alibi", "none"],
    "rotary_pairing": ["adjacent", "split-halves"],
    "rotary_base": [10000, 50],
    "rotary_width": [0, 0, 2],
    "rotary_stretch": [1, 8],
    "rotary_context": [30],
    "norm": ["layer", "rms"],
    "norm_epsilon": [1e-5, 0.3],
    "mlp": ["gelu", "gelu-tanh", "relu", "squared-relu", "swiglu", "geglu", "geglu-tanh", "none"],
    "mlp_width": [0, 7],
    "attention": ["fused", "per-head"],
    "scaled": ["true", "false"],
    "qk_norm": ["true", "false"],
    "qk_gain": ["true"],
    "bias": ["true", "false"],
    "qkv_bias": ["true", "false"],
    "tied": ["true", "false"],
    "dropout": [0, 0.2],
}


def random_run(seed, folder):
    """One step of a random model of each task in turn. Its weights are then drawn again, large."""
    draw, task = random.Random(seed), ["reverse", "text", "pairs", "labels"][seed % 4]
    fields = {name: draw.choice(values) for name, values in FIELDS.items()}
    moot = {
        **{name: fields["positions"] != "rotary" for name in fields if name.startswith("rotary")},
        "rotary_context": fields["positions"] != "rotary" or fields["rotary_stretch"] == 1,
        "qk_gain": fields["qk_norm"] == "false"
        or fields["attention"] == "per-head"
        or seed % 3 == 0,
        "mlp_width": fields["mlp"] == "none",
        "kv_heads": fields["attention"] == "per-head",
        "causal": task == "text",
        "tied": task == "labels",
    }
    data = folder.with_suffix(".csv")
    data.write_text("input,answer\n" + "".join(f"{n * 37},{'xyz'[n % 3]}\n" for n in range(200)))
    folder.with_suffix(".json").write_text(f'{{"data": {{"task": "{task}"}}}}')
    flags = {"reverse": [], "text": ["--text", data]}.get(task, ["--data", data])
    flags += ["--set", *(f"{n}={x}" for n, x in fields.items() if not moot.get(n)), "batch=2"]
    program("train", folder.with_suffix(".json"), "--out", folder, "--steps", 1, *flags)
    torch.manual_seed(seed)
    weights = load_file(folder / "model.safetensors")
    drawn = {name: torch.randn_like(x) * 0.4 for name, x in weights.items()}
    save_file(drawn, folder / "model.safetensors")
    return folder


def assert_same_in_cpp(model, folder, tmp_path, padded=True):
    o = model.options
    inputs = {"tokens": torch.randint(o.vocab_size, (3, 9))}
    if padded:
        inputs["key_mask"] = (torch.rand(3, 9) > 0.3).index_fill(1, torch.tensor(4), True)
    if o.task == "pairs":
        inputs["answer"] = torch.randint(o.logit_count, (3, 5))
    save_file(inputs, tmp_path / "inputs")
    probe("batch", folder, tmp_path / "inputs", tmp_path / "results")
    weights = {f"weights.{i}": x for i, x in enumerate(model.attention_weights(**inputs))}
    assert_close({"logits": model(**inputs), **weights}, load_file(tmp_path / "results"), 1e-4)


def test_every_field_of_a_model_is_tried():
    from_the_data = {"task", "vocab_size", "logit_count"}
    names = {field.name for field in dataclasses.fields(headwise._description.Options)}
    stretch = {"rotary_stretch", "rotary_context"}
    assert (
        names - from_the_data - {"rotary_frequencies"} == set(FIELDS) - stretch
    )  # which `load` checks against the recipe's


@pytest.mark.parametrize("seed", range(48))
def test_any_model_matches_the_cpp_one_and_is_saved_whole(seed, tmp_path):
    folder = random_run(seed, tmp_path / "run")
    state = torch.get_rng_state()
    model = headwise.load(folder)
    model.save(tmp_path / "saved")
    assert state.equal(torch.get_rng_state())
    assert_same_in_cpp(model, folder, tmp_path, padded=seed % 8 < 4)
    assert_close(*(load_file(x / "model.safetensors") for x in (tmp_path / "saved", folder)), 0)
    assert headwise.load(tmp_path / "saved").options == model.options


def _trained(model):
    optimizer = torch.optim.SGD(model.train().parameters(), 0.1)
    answer = {"answer": torch.zeros(1, 2).long()} if model.decoder else {}
    model(torch.ones(1, 4).long(), **answer).square().mean().backward()
    optimizer.step()


def _in_the_other_form(model):
    if model.options.qk_gain:  # which only the fused form has
        return
    for block in [x for x in model.modules() if hasattr(x, "attention")]:
        for name in {"attention", "cross_attention"} & set(block._modules):
            is_fused = isinstance(getattr(block, name), headwise.MultiHeadAttention)
            convert = headwise.to_per_head if is_fused else headwise.to_fused
            setattr(block, name, convert(getattr(block, name)))


def _deeper(model):
    for stack in filter(None, [model, model.decoder]):
        stack.blocks.append(copy.deepcopy(stack.blocks[0]))


EDITS = {
    "trained": _trained,
    "a head zeroed": lambda m: (a := m.blocks[0].attention).set_weight(
        "value", a.get_weight("value", 0) * 0, 0
    ),
    "gated": lambda m: m.blocks[0].attention.set_head_gate(torch.rand(m.options.heads)),
    "untied": lambda m: setattr(m.head, "weight", torch.nn.Parameter(m.head.weight * 2)),
    "in the other form": _in_the_other_form,
    "deeper": _deeper,
    "in float64": lambda m: m.double(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_saved(edit, tmp_path):
    for seed in range(4):
        model = headwise.load(random_run(seed, tmp_path / f"run{seed}"))
        EDITS[edit](model)
        model.save(tmp_path / f"edited{seed}")
        assert_same_in_cpp(model.eval(), tmp_path / f"edited{seed}", tmp_path)


def test_the_program_writes_what_an_edited_model_writes(story_model, tmp_path):
    model = headwise.load(story_model)
    before = model.generate("17 匹", 150, temperature=0)  # which outgrows the context
    flags = ["--prompt", "17 匹", "--tokens", 150, "--temperature", 0]
    assert program("generate", story_model, *flags) == before + "\n"
    model.blocks[0].mlp_out.weight.detach().neg_()
    model.save(tmp_path)
    after = model.generate("17 匹", 150, temperature=0)
    assert after != before and program("generate", tmp_path, *flags) == after + "\n"


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda b: setattr(b, "activation", torch.nn.Tanh()), "activation has the class 'Tanh'"),
        (lambda b: setattr(b.attention, "rotary_base", 7.0), "attention has the rotary_base 7.0"),
        (lambda b: setattr(b.mlp_in, "lora", torch.nn.Identity()), "mlp_in.lora was added"),
        (lambda b: b.mlp_in.weight.detach().div_(0), "mlp_in.weight is not finite"),
    ],
)
def test_an_edit_that_would_be_lost_is_refused(edit, words, story_model, tmp_path):
    model = headwise.load(story_model)
    edit(model.blocks[0])
    with pytest.raises((ValueError, RuntimeError), match=words):
        model.save(tmp_path / "never")
    assert not (tmp_path / "never").exists()


def test_a_pretrained_model_opens_and_is_not_overwritten(small_llama, tmp_path):
    for folder in (small_llama, folder_of(GPT2)):
        model = headwise.load(folder)
        assert_same_in_cpp(model, folder, tmp_path)
        flags = ["--prompt", PROMPT, "--tokens", 5, "--temperature", 0]
        text = model.generate(PROMPT, 5, temperature=0)
        assert program("generate", folder, *flags) == text + "\n"
    assert model.decode(model.encode(PROMPT)) == PROMPT
    model = headwise.load(small_llama)
    model.save(tmp_path / "saved")
    assert program("generate", tmp_path / "saved", *flags) == program(
        "generate", small_llama, *flags
    )
    with pytest.raises(RuntimeError, match="not in headwise's format"):
        model.save(shutil.copytree(small_llama, tmp_path / "copy"))


def test_each_task_is_answered_as_by_the_program(dates_model, tmp_path):
    for seed, prompt in ((0, "abcdabcd"), (3, "37"), (None, "March 3, 2021")):
        folder = dates_model if seed is None else random_run(seed, tmp_path / f"run{seed}")
        model = headwise.load(folder)
        if model.options.causal or seed != 0:
            printed = program("generate", folder, "--prompt", prompt)
            assert model.generate(prompt) == printed.strip().split("\t")[0]
    tokens = model.encode(prompt)
    assert model.decode(tokens) == prompt
    assert model.decode(model.generate(tokens), answer=True) == "2021-03-03"
    with pytest.raises(ValueError, match="answer=True"):
        model.decode(model.generate(tokens))


def test_sampling_follows_its_seed_and_the_hooks_and_keeps_the_mode(story_model):
    model = headwise.load(story_model).train()
    texts = [model.generate("1", 40, temperature=2, seed=seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert model.generate("1", 40, top_k=1) == model.generate("1", 40, temperature=0)
    cat = model.encode("猫")[0]
    model.head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, cat, 99))
    rows = model.generate(model.encode("12").view(2, 1), 2)
    assert [model.decode(row) for row in rows] == ["1猫猫", "2猫猫"]
    assert all(module.training for module in model.modules())


def test_it_is_copied_pickled_and_drawn(story_model, small_llama, dates_model):
    for folder in (dates_model, small_llama, story_model):
        model = headwise.load(folder)
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert twin.generate("1", 9, seed=0) == model.generate("1", 9, seed=0)
            assert twin.is_tied() == model.is_tied()
    tokens = model.encode("3 匹の猫")
    labels = [model.decode(token) for token in tokens[0]]
    assert labels == list("3 匹の猫")
    assert "\\u732b" in headwise.attention_page(model.attention_weights(tokens), labels).html


def test_the_example_edits_a_run(story_model, tmp_path):
    text = run(sys.executable, ROOT / "examples/edit_a_run.py", story_model, tmp_path)
    flags = ["--prompt", "1 sat on", "--tokens", 40, "--temperature", 0]
    assert program("generate", tmp_path, *flags) == text


def test_every_stored_format_opens(tmp_path):
    files = list((ROOT / "tests").rglob("model.json"))
    assert len(files) > 2
    for file in files:
        model = headwise.load(file.parent)
        inputs = {"answer": torch.zeros(1, 1).long()} if model.decoder else {}
        inputs["tokens"] = torch.zeros(1, 2).long()
        save_file(inputs, tmp_path / "inputs")
        probe("batch", file.parent, tmp_path / "inputs", tmp_path / "results")
        assert_close(model(**inputs), load_file(tmp_path / "results")["logits"])
