"""Hugging Face folders as transformers saves them, and `headwise export` as it opens them."""

import json
import shutil

import pytest
from conftest import headwise, refusal

torch = pytest.importorskip("torch")
import transformers  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from test_pretrained import GPT2, PROMPT, assert_same_model, folder_of, probe_texts  # noqa: E402


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_bytes()), **changes}))


def greedy(folder, prompt=PROMPT, tokens=20):
    return headwise("generate", folder, "--prompt", prompt, "--tokens", tokens, "--temperature", 0)


def opened(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def greedy_in_transformers(folder, prompt, tokens=20):
    model, tokenizer = opened(folder)
    output = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=tokens)
    return tokenizer.decode(output[0], skip_special_tokens=True) + "\n"


def test_weights_may_be_in_shards_or_from_torch_save(small_llama, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(small_llama)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    shutil.copy(small_llama / "tokenizer.json", tmp_path)
    shards = sorted(tmp_path.glob("model-*"))
    assert len(shards) > 2 and greedy(tmp_path) == greedy(small_llama)
    shards[1].unlink()
    assert shards[1].name in refusal("generate", tmp_path)
    edit(tmp_path / "model.safetensors.index.json", weight_map={"a": "../a"})
    assert "not in its own folder" in refusal("generate", tmp_path)

    (tmp_path / "model.safetensors.index.json").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert greedy(tmp_path) == greedy(small_llama)


def test_the_generation_config_gives_the_end_tokens(small_llama, tmp_path):
    folder = shutil.copytree(small_llama, tmp_path / "copy")
    model, tokenizer = opened(folder)
    tokens = tokenizer(PROMPT, return_tensors="pt").input_ids
    new = model.generate(tokens, max_new_tokens=5)[0, -5:].tolist()
    edit(folder / "generation_config.json", eos_token_id=[1, new[-1]])
    assert greedy(folder) == greedy(small_llama, tokens=new.index(new[-1])) != greedy(small_llama)


@pytest.mark.parametrize("dropped", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_tying_is_decided_as_transformers_decides_it(dropped, small_llama, tmp_path):
    folder = shutil.copytree(small_llama, tmp_path / "copy")
    edit(folder / "config.json", tie_word_embeddings=True)
    weights = load_file(small_llama / "model.safetensors")
    weights.pop(dropped, None)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert_same_model(folder, tmp_path, 5)


def test_a_fine_tuned_distilgpt2_gives_the_same_text_in_transformers(story, tmp_path):
    settings = ["--set", "context=32", "batch=2", "warmup=0", "held_out=0.01", "--steps", 3]
    headwise(
        "train", "--init", folder_of(GPT2), "--text", story, *settings, "--out", tmp_path / "run"
    )
    headwise("export", tmp_path / "run", "--out", tmp_path / "out")
    assert greedy_in_transformers(tmp_path / "out", PROMPT) == greedy(tmp_path / "run")
    name = "transformer.h.0.attn.c_attn.weight"
    before, after = (
        load_file(f / "model.safetensors")[name] for f in (folder_of(GPT2), tmp_path / "out")
    )
    assert not before.equal(after) and opened(tmp_path / "out")[1].eos_token == "<|endoftext|>"


@pytest.fixture(scope="module")
def small_gpt2(small_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 99, "vocab_size": 400}
    config = transformers.GPT2Config(**sizes, initializer_range=0.5, attn_pdrop=0.3, pad_token_id=1)
    config.update({"bos_token_id": 0, "eos_token_id": 0, "task": "mine"})
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(folder)
    model = json.loads((small_llama / "tokenizer.json").read_text())["model"]
    special = {"bos_token": "<s>", "eos_token": "<s>", "unk_token": "<s>", "pad_token": "</s>"}
    tokenizer = transformers.GPT2Tokenizer(
        model["vocab"], [*map(tuple, model["merges"])], **special
    )
    tokenizer.chat_template = "{% for m in messages %}<s>{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("tokenizer_config.json", {"add_prefix_space": True}),
        (
            "tokenizer_config.json",
            {"add_prefix_space": True, "tokenizer_class": "TokenizersBackend"},
        ),
        ("tokenizer_config.json", {"sep_token": "aa"}),
        ("config.json", {"num_attention_heads": 4}),
    ],
)
def test_a_setting_means_what_it_does_in_transformers(file, change, small_gpt2, tmp_path):
    folder = shutil.copytree(small_gpt2, tmp_path / "copy")
    edit(folder / file, **change)
    model, tokenizer = opened(folder)
    expected = model.float()(**tokenizer("Größe aaaa", return_tensors="pt")).logits
    actual = probe_texts("model", folder, {"prompt": "Größe aaaa"}, tmp_path)["logits"]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_an_export_keeps_the_bases_files_and_fields(small_gpt2, story, tmp_path):
    base, out = shutil.copytree(small_gpt2, tmp_path / "base"), tmp_path / "out"
    headwise(
        "train", "--init", base, "--text", story, story, "--steps", 1, "--out", tmp_path / "run"
    )
    shutil.rmtree(base)
    headwise("export", tmp_path / "run/best", "--out", out)
    before, after = (json.loads((each / "config.json").read_text()) for each in (small_gpt2, out))
    assert after == before | {"dtype": "float32"}
    tokenizer = opened(out)[1]
    assert tokenizer.pad_token == "</s>"
    assert tokenizer.apply_chat_template([{"content": "hi"}], tokenize=False) == "<s>hi"


LLAMA_SHAPE = ["positions=rotary", "norm=rms", "mlp=swiglu"]


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["bias=on", "tied=off", "scaled=off", "mlp=squared-relu", "attention=per-head"],
        [*LLAMA_SHAPE, "kv_heads=2", "bias=on", "rotary_base=50"],
        [*LLAMA_SHAPE, "rotary_pairing=split-halves", "tied=off"],
    ],
)
def test_our_own_models_are_exported(settings, story, tmp_path):
    run, out, prompt = tmp_path / "run", tmp_path / "out", "17 匹の猫 😺 sat"
    small = ["layers=2", "width=32", "init_std=0.2", "warmup=0", "learning_rate=0.02", *settings]
    headwise("train", "char-small", "--text", story, "--out", run, "--steps", 20, "--set", *small)
    headwise("export", run, "--out", out)
    model, tokenizer = opened(out)
    expected = probe_texts("model", run, {"prompt": prompt}, tmp_path)["logits"]
    actual = model(**tokenizer(prompt, return_tensors="pt")).logits
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    assert greedy_in_transformers(out, prompt) == greedy(run, prompt) == greedy(out, prompt)
    with pytest.raises(Exception, match="has not seen"):
        tokenizer("Z")
    model.save_pretrained(tmp_path / "again")
    tokenizer.save_pretrained(tmp_path / "again")
    assert greedy(tmp_path / "again", prompt) == greedy(run, prompt)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["qk_norm=on", "window=4"], ["model.qk_norm is true", "model.window is 4"]),
        (["positions=alibi", "kv_heads=2"], ['model.positions is "alibi"', "model.kv_heads is 2"]),
        (["positions=rotary", "scaled=off"], ["Llama", "model.norm", "model.mlp", "model.scaled"]),
        (["d_k=5"], ["model.head_width is 5"]),
        (["causal=off"], ["model.causal is false"]),
    ],
)
def test_export_names_the_fields_in_the_way(settings, words, tmp_path):
    headwise("train", "reverse", "--out", tmp_path / "run", "--steps", 1, "--set", *settings)
    message = refusal("export", tmp_path / "run", "--out", tmp_path / "out")
    assert all(each in message for each in words) and not (tmp_path / "out").exists()


def test_export_overwrites_nothing(small_llama):
    assert "choose another folder" in refusal("export", small_llama, "--out", small_llama)
