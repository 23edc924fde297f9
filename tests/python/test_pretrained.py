"""GPT-2, Llama and Qwen folders against `transformers` and `tokenizers`. Skipped when offline."""

import functools
import json
import random
import shutil
from pathlib import Path

import pytest
from conftest import BUILD, headwise, metrics, probe, refusal, run

torch = pytest.importorskip("torch")
import huggingface_hub  # noqa: E402
import tokenizers  # noqa: E402
import transformers  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

GPT2, LLAMA = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "In 1905, a clerk in Zürich wrote 光 on a page, and then"
TEXTS = [
    "I'm sure they'll say it's 3.14159, or 1,000,000 — isn't it?  WE'VE   seen\tworse.\n\n",
    "Größe, naïve, déjà vu; Ελληνικά; русский язык; עברית; العربية ١٢٣; हिन्दी में; ไทย",
    "吾輩は猫である。名前はまだ無い。我能吞下玻璃。한국어 ２０２６ ½ Ⅷ",
    "👩‍👩‍👧 🇯🇵 e\u0301 a\u00a0b\u2003c\u2028d\u0085e\u200bf \r\n",
    "<|endoftext|>def f(x):\n    return x**2  # <|im_start|> <|endoftext| ",
    " " * 300 + "a" * 3000 + "!" * 500,
]


@functools.cache
def folder_of(name):
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


def probe_texts(mode, subject, texts, tmp_path):
    save_file({"unused": torch.zeros(1)}, tmp_path / "texts", texts)
    probe(mode, subject, tmp_path / "texts", tmp_path / "results")
    return load_file(tmp_path / "results")


def assert_same_tokens(file, tmp_path):
    chance = random.Random(0)
    shuffled = ["".join(chance.choices("".join(TEXTS[:5]), k=200)) for _ in range(100)]
    texts = {str(i): text for i, text in enumerate(TEXTS + shuffled)}
    ours = probe_texts("tokenize", file, texts, tmp_path)
    theirs = tokenizers.Tokenizer.from_file(str(file))
    for name, text in texts.items():
        assert ours[name].tolist() == theirs.encode(text).ids, text


def assert_same_model(folder, tmp_path, new_tokens):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    tokens = torch.tensor([tokenizer.encode(PROMPT).ids])
    expected = model(tokens, output_attentions=True)
    actual = probe_texts("model", folder, {"prompt": PROMPT}, tmp_path)
    torch.testing.assert_close(actual["logits"], expected.logits, rtol=0, atol=1e-3)
    weights = torch.stack(expected.attentions)
    torch.testing.assert_close(actual["weights"], weights, rtol=0, atol=1e-4)

    greedy = model.generate(tokens, max_new_tokens=new_tokens, do_sample=False)[0].tolist()
    flags = ["--prompt", PROMPT, "--tokens", new_tokens, "--temperature", 0]
    assert headwise("generate", folder, *flags) == tokenizer.decode(greedy) + "\n"


def save_small_llama(folder):
    """Random weights, with what SmolLM2 lacks: biases, an untied head, and Llama 3's tokenizer."""
    steps = tokenizers.pre_tokenizers
    words = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+(?!\S)"
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=True))
    tokenizer.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(words), "isolated"), steps.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<s>", "</s>"], initial_alphabet=steps.ByteLevel.alphabet()
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 400}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, **heads, attention_bias=True, mlp_bias=True, bos_token_id=0, eos_token_id=1
    )
    model = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", [GPT2, LLAMA])
def test_a_published_model_matches(name, tmp_path):
    assert_same_tokens(folder_of(name) / "tokenizer.json", tmp_path)
    assert_same_model(folder_of(name), tmp_path, 40)


def test_a_random_llama_matches(small_llama, tmp_path):
    assert_same_tokens(small_llama / "tokenizer.json", tmp_path)
    assert_same_model(small_llama, tmp_path, 40)


STRETCH = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.5, "high_freq_factor": 3.0}
STRETCH |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}
FAMILIES = {
    "llama": {"rope_parameters": STRETCH, "head_dim": 16},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 12},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_past_its_first_length_and_is_exported_whole(
    family, small_llama, tmp_path
):
    import headwise as package

    folder = tmp_path / "base"
    if family == "llama":
        shutil.copytree(small_llama, folder)
    else:  # with the normalizer and the rule for words that Qwen's own class has
        bpe = json.loads((small_llama / "tokenizer.json").read_bytes())["model"]
        merges = [tuple(pair) for pair in bpe["merges"]]
        transformers.Qwen2Tokenizer(bpe["vocab"], merges).save_pretrained(folder)
    assert_same_tokens(folder / "tokenizer.json", tmp_path)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 410}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    config = transformers.AutoConfig.for_model(family, **sizes, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)

    tokens = torch.randint(400, (2, 200))
    save_file({"tokens": tokens}, tmp_path / "inputs")
    probe("batch", folder, tmp_path / "inputs", tmp_path / "results")
    package.load(folder).save(tmp_path / "run")
    found = [load_file(tmp_path / "results")["logits"], package.load(folder)(tokens)]
    for name in ("base", "run"):
        description = tmp_path / "run/model.json"  # without the base's own config to fall back on
        description.write_text(json.dumps(json.loads(description.read_text()) | {"base_files": {}}))
        headwise("export", tmp_path / name, "--out", out := tmp_path / f"from-{name}")
        again = transformers.AutoModelForCausalLM.from_pretrained(out)
        assert type(again) is type(model)
        found += [again(tokens).logits, package.load(out)(tokens)]
    for logits in found:
        torch.testing.assert_close(logits, model(tokens).logits, rtol=0, atol=1e-4)
    assert_same_model(folder, tmp_path, 20)


def assert_same_beams(folder, prompts, beams, tokens, tmp_path):
    """Returns how many of them reached an end token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = {str(i): torch.tensor(prompt) for i, prompt in enumerate(prompts)}
    save_file(rows, tmp_path / "prompts", {"beams": str(beams), "tokens": str(tokens)})
    probe("beams", folder, tmp_path / "prompts", tmp_path / "results")
    ours = [row.tolist() for _, row in sorted(load_file(tmp_path / "results").items())]
    padded = torch.nn.utils.rnn.pad_sequence([*rows.values()], True, -1, padding_side="left")
    options = {"num_beams": beams, "max_new_tokens": tokens, "do_sample": False}
    theirs = model.generate(padded.clamp_min(0), attention_mask=padded >= 0, **options)
    for own, other in zip(ours, theirs[:, padded.shape[1] :].tolist(), strict=True):
        assert own == other[: len(own)] and len(set(other[len(own) :])) <= 1
    return sum(len(own) < tokens for own in ours)


def test_beam_search_gives_the_tokens_of_transformers(tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder_of(LLAMA) / "tokenizer.json"))
    asked = "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n"
    prompts = [tokenizer.encode(text).ids for text in (PROMPT, "Once", asked)]
    assert assert_same_beams(folder_of(LLAMA), prompts, 3, 24, tmp_path) > 0


@pytest.mark.parametrize("beams", [2, 5])
def test_beams_end_as_in_transformers(beams, small_llama, tmp_path):
    folder = shutil.copytree(small_llama, tmp_path / "copy")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(1, 150)]}))
    chance = random.Random(beams)
    prompts = [chance.choices(range(400), k=chance.randint(1, 9)) for _ in range(10)]
    assert assert_same_beams(folder, prompts, beams, 15, tmp_path) > 1


def test_minilm_is_built_from_our_layers_and_gets_a_new_head(tmp_path):
    folder = folder_of("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    texts = ["A fine film.", "Dull, and far too long.", "I loved it", "Never again!"]
    ids = torch.tensor([each.ids for each in tokenizer.encode_batch(texts)])
    states = transformers.AutoModel.from_pretrained(folder)(ids, ids != 0).last_hidden_state
    save_file(
        {"ids": ids, "states": states.detach(), "labels": torch.arange(4) % 2}, tmp_path / "data"
    )
    printed = run(BUILD / "examples/minilm", folder, tmp_path / "data", tmp_path / "run")
    difference, loss = (float(line.split()[-1]) for line in printed.splitlines())
    assert difference < 1e-4 and loss < 0.2


def test_fine_tuning_starts_from_the_base_and_stands_alone(small_llama, story, tmp_path):
    base = shutil.copytree(small_llama, tmp_path / "base")
    start = ["train", "--init", base, "--text", story, "--set", "context=32"]
    headwise(*start, "learning_rate=0", "--steps", 1, "--out", tmp_path / "still")
    headwise(*start, "learning_rate=0.02", "--steps", 100, "--out", tmp_path / "tuned")
    assert "architecture" in refusal(*start, "layers=1", "--out", tmp_path / "never")

    logits = [
        probe_texts("model", folder, {"prompt": PROMPT}, tmp_path)["logits"].clone()
        for folder in (base, tmp_path / "still")
    ]
    assert torch.equal(*logits)
    shutil.rmtree(base)
    assert metrics(tmp_path / "tuned")[-1]["val_loss"] < metrics(tmp_path / "still")[-1]["val_loss"]
    text = headwise("generate", tmp_path / "tuned", "--prompt", "17 匹の", "--temperature", 0)
    assert "猫 😺 sat on" in text


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("config.json", {"model_type": "mamba"}, "mamba"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("config.json", {"rope_scaling": {"type": "linear", "factor": 2}}, "linear"),
        ("config.json", {"head_dim": 64}, "W_k.bias must be [128]"),
        ("config.json", {"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ("config.json", {"model_type": "qwen3"}, "attention_bias"),
        ("config.json", {"model_type": "qwen3", "attention_bias": False, "rms_norm_eps": 1}, "eps"),
        ("config.json", {"rope_parameters": {"rope_type": "llama3"}}, "factor"),
        ("config.json", {"is_causal": False}, "is_causal"),
        ("config.json", {"sliding_window": 4}, "sliding_window"),
        ("generation_config.json", {"repetition_penalty": 1.2}, "repetition_penalty"),
        ("config.json", {"num_hidden_layers": 1}, "layers.1.input_layernorm.weight is not"),
        ("tokenizer.json", {"normalizer": {"type": "NFKC"}}, "NFKC"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Metaspace"}}, "Metaspace"),
        ("tokenizer.json", {"model": {"type": "Unigram"}}, "Unigram"),
        ("tokenizer.json", {"model": {"type": "BPE", "byte_fallback": True}}, "byte_fallback"),
        ("tokenizer.json", {"model": {"type": "BPE"}}, "damaged"),
    ],
)
def test_what_is_not_supported_is_named(file, change, words, small_llama, tmp_path):
    path = shutil.copytree(small_llama, tmp_path / "copy") / file
    path.write_text(json.dumps({**json.loads(path.read_bytes()), **change}))
    assert words in refusal("generate", path.parent)
