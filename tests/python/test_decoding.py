"""The cache from Python, a call's own positions, and the examples that steer a cache."""

import copy
import sys

import pytest
from conftest import BUILD, ROOT, refusal, run
from conftest import headwise as program

torch = pytest.importorskip("torch")
import headwise  # noqa: E402
from test_load import random_run  # noqa: E402
from test_transforms import assert_close  # noqa: E402

ROTARY = {
    "rotary": "split-halves",
    "rotary_frequencies": [1, 0.3],
    "qk_norm": True,
    "qk_gain": True,
}


@torch.no_grad()
def test_a_modules_cache_is_selected_and_truncated():
    module = headwise.MultiHeadAttention(24, 4, num_kv_heads=2, **ROTARY)
    x, real = torch.randn(3, 9, 24), torch.arange(9) >= torch.tensor([[0], [2], [1]])
    call = {"causal": True, "window": 6}
    expected = module(x, key_mask=real, **call)
    cache = module.make_cache(3, 4, window=6)
    assert_close(module(x[:, :7], cache=cache, key_mask=real[:, :7], **call), expected[:, :7], 1e-5)
    before = copy.deepcopy(cache)
    cache.select([2, 0])
    cache.truncate([4, 6])
    assert cache.real_lengths().tolist() == [3, 6] and cache.keys().shape == (2, 2, 6, 6)
    following = torch.stack([x[2, 4:7], x[0, 6:9]])
    wanted = torch.stack([expected[2, 4:7], expected[0, 6:9]])
    assert_close(module(following, cache=cache, **call), wanted, 1e-5)
    assert_close(module(x[:, 7:], cache=before, **call), expected[:, 7:], 1e-5)
    with pytest.raises(RuntimeError, match="holds a batch of 2"):
        module(x, cache=cache, **call)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no_grad"):
        module(x, cache=before, **call)
    with pytest.raises(TypeError, match="no option 'cache'"):
        headwise.PerHeadMultiHeadAttention(24, 4)(x, cache=before)


def test_positions_and_frequencies_work_under_transforms_and_in_an_export():
    module = headwise.MultiHeadAttention(24, 4, **ROTARY)
    x, kept = torch.randn(2, 5, 24), torch.tensor([0, 3, 4])
    expected = module(x, mask=torch.isin(torch.arange(5), kept).expand(5, 5))[:, kept]
    x = x[:, kept]
    exported = torch.export.export(module, (x,), {"positions": kept}).run_decompositions().module()
    for attend in (module, exported, torch.compile(module, backend="aot_eager", fullgraph=True)):
        assert_close(attend(x, positions=kept), expected, 1e-5)
    batched = torch.vmap(lambda positions: module(x, positions=positions))(kept.expand(2, 3))
    assert_close(batched[1], expected, 1e-5)
    with pytest.raises(RuntimeError, match="has rotary positions"):
        headwise.MultiHeadAttention(24, 4)(x, positions=kept)


@pytest.mark.parametrize("seed", range(1, 60, 4))
@torch.no_grad()
def test_any_model_of_a_text_decodes_through_its_cache(seed, tmp_path):
    model = headwise.load(random_run(seed, tmp_path / "run"))
    if model.options.attention == "per-head":
        with pytest.raises(ValueError, match="fused"):
            model.make_cache(1)
        return
    tokens = torch.randint(model.options.vocab_size, (2, 9))
    real = torch.arange(9) >= torch.tensor([[0], [2]])
    cache = model.make_cache(2)
    model(tokens[:, :5], real[:, :5], cache=cache)
    cache.truncate(4)
    cache.select(rows := [1, 1, 0])
    assert_close(model(tokens[rows, 4:], cache=cache), model(tokens, real)[rows, 4:], 1e-4)
    if not model.options.window and model.options.positions != "alibi":
        tree = {
            "positions": torch.tensor([0, 1, 1, 2]),
            "key_ranges": headwise.tree_ranges([-1, 0, 0, 2]),
        }
        path = [0, 2, 3]
        assert_close(model(tokens[:, :4], **tree)[:, path], model(tokens[:, path]), 1e-4)


def test_the_beam_search_example_writes_what_the_program_does(story_model):
    printed = run(sys.executable, ROOT / "examples/beam_search.py", story_model, "1 sat")
    assert printed == program(
        "generate", story_model, "--prompt", "1 sat", "--beams", 4, "--tokens", 20
    )
    assert "--beams" in refusal("generate", story_model, "--beams", 4, "--temperature", 0.5)


def test_speculative_decoding_writes_the_larger_models_text(story_model, story, tmp_path):
    settings = ["--steps", 25, "--set", "layers=1", "width=16"]
    program("train", "char-fast", "--text", story, "--out", tmp_path, *settings)
    greedy = ["--prompt", "1 sat", "--tokens", 50, "--temperature", 0]
    text = run(BUILD / "examples/speculative_decoding", tmp_path, story_model, "1 sat", 50)
    assert (
        text == program("generate", story_model, *greedy) != program("generate", tmp_path, *greedy)
    )
