"""`attn_implementation="headwise"` against eager attention, on small random models."""

import copy
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
import headwise  # noqa: E402
from headwise import _transformers  # noqa: E402
from transformers import masking_utils as masking  # noqa: E402

headwise.register_with_transformers()

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES.update(initializer_range=0.2, pad_token_id=0, bos_token_id=1, eos_token_id=None)
GROUPED = {**SIZES, "num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
WINDOWED = {**GROUPED, "sliding_window": 4}
DECODERS = {
    "gpt2": SIZES,
    "llama": GROUPED,
    "mistral": WINDOWED,
    "gemma2": {**WINDOWED, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gpt_oss": {**WINDOWED, "num_local_experts": 2, "num_experts_per_tok": 1},
}
# These compute with the mask themselves.
OWN_ATTENTION = {"bloom": SIZES, "mpt": SIZES, "xglm": {**SIZES, "ffn_dim": 48}}
TOKENS = torch.randint(2, 50, (3, 11), generator=torch.Generator().manual_seed(0))
RIGHT_PADDED = (torch.arange(11) < torch.tensor([[11], [7], [2]])).long()
LEFT_PADDED = RIGHT_PADDED.flip(1)
PACKED = torch.tensor([[*range(5), *range(6)], [*range(11)], [*range(2), *range(8), 0]])


def twins(family, sizes, kind="AutoModelForCausalLM"):
    """The same weights under eager attention and under headwise."""
    config = transformers.AutoConfig.for_model(family, **sizes)
    models = []
    for name in ("eager", "headwise"):
        torch.manual_seed(0)
        make = getattr(transformers, kind).from_config
        models.append(make(copy.deepcopy(config), attn_implementation=name).eval())
    return models


def assert_same(models, real=None, **inputs):
    """Logits and gradients. A padding token that sees nothing is left out."""
    results = []
    for model in models:
        model.zero_grad()
        logits = model(**inputs).logits
        logits = logits if real is None else logits[real.bool()]
        logits.sin().mean().backward()
        results.append([logits, *(p.grad for p in model.parameters() if p.grad is not None)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)


def assert_same_text(models, **options):
    options.update(max_new_tokens=7, do_sample=False, output_logits=True)
    theirs, ours = (m.generate(TOKENS, **options, return_dict_in_generate=True) for m in models)
    assert ours.sequences.equal(theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=2e-5)


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of `attention`."""
    seen = []

    def attention(*inputs, **options):
        seen.append({name: x for name, x in options.items() if x is not None})
        return headwise.attention(*inputs, **options)

    monkeypatch.setattr(_transformers, "attention", attention)
    return seen


@pytest.mark.parametrize("family", DECODERS)
def test_decoders_match_with_no_mask_built(family, calls):
    models = twins(family, DECODERS[family])
    assert_same(models, input_ids=TOKENS)
    for real in (RIGHT_PADDED, LEFT_PADDED):
        assert_same(models, real, input_ids=TOKENS, attention_mask=real)
    assert_same(models, input_ids=TOKENS, position_ids=PACKED, use_cache=False)
    assert_same_text(models, attention_mask=LEFT_PADDED)
    assert_same_text(models, attention_mask=LEFT_PADDED, num_beams=2)
    used = set().union(*calls)
    assert not used & {"mask", "bias"}
    expected = {"mistral": {"window"}, "gemma2": {"window", "softcap"}, "gpt_oss": {"sinks"}}
    assert used >= {"causal", "key_mask", *expected.get(family, ())}
    assert "segments" in used or family == "gpt_oss"  # which gives its mask no positions
    assert_same_text(models, attention_mask=LEFT_PADDED, cache_implementation="static")


@pytest.mark.parametrize("family", OWN_ATTENTION)
def test_a_model_that_reads_its_mask_gets_the_real_one(family):
    models = twins(family, OWN_ATTENTION[family])
    assert_same(models, LEFT_PADDED, input_ids=TOKENS, attention_mask=LEFT_PADDED)
    assert_same_text(models, attention_mask=LEFT_PADDED)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_encoders_match(family, calls):
    sizes = {**SIZES, "intermediate_size": 48, "local_attention": 4}
    models = twins(family, sizes, "AutoModelForMaskedLM")
    assert_same(models, input_ids=TOKENS)
    assert_same(models, RIGHT_PADDED, input_ids=TOKENS, attention_mask=RIGHT_PADDED)
    assert calls and not set().union(*calls) & {"mask", "bias"}


def test_t5_matches(calls):
    sizes = {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2}
    models = twins("t5", {**sizes, "decoder_start_token_id": 0}, "AutoModelForSeq2SeqLM")
    inputs = {"attention_mask": RIGHT_PADDED, "decoder_input_ids": TOKENS[:, :5]}
    assert_same(models, input_ids=TOKENS, **inputs)
    assert_same_text(models, attention_mask=RIGHT_PADDED)
    assert calls and all("key_mask" in call or call["causal"] for call in calls)


def test_vit_matches(calls):
    sizes = {**SIZES, "intermediate_size": 48, "image_size": 12, "patch_size": 4}
    models = twins("vit", sizes, "AutoModelForImageClassification")
    assert_same(models, pixel_values=torch.randn(2, 3, 12, 12))
    assert calls


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_gradient_checkpointing(family, reentrant):
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    models = twins(family, {**DECODERS[family], **no_dropout})
    for model in models:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(models, LEFT_PADDED, input_ids=TOKENS, attention_mask=LEFT_PADDED)


def test_a_users_mask_the_weights_and_compiling():
    eager, ours = twins("gemma2", DECODERS["gemma2"])
    assert_same([eager, ours], input_ids=TOKENS, attention_mask=torch.randn(3, 1, 11, 11))
    torch.testing.assert_close(
        *(m(TOKENS, output_attentions=True).attentions for m in (eager, ours))
    )
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_same([eager, compiled], LEFT_PADDED, input_ids=TOKENS, attention_mask=LEFT_PADDED)


@pytest.mark.parametrize("family", DECODERS)
def test_the_weights_come_when_they_are_asked_for(family):
    theirs, ours = (m(TOKENS, output_attentions=True) for m in twins(family, DECODERS[family]))
    assert len(ours.attentions) == 2
    torch.testing.assert_close(ours.attentions, theirs.attentions)


def test_a_mask_that_is_not_recognized_is_built_in_full():
    causal, ids = masking.causal_mask_function, (PACKED == 0).cumsum(1)
    packed = masking.packed_sequence_mask_function(ids)
    remapped = masking.remap_positions_for_packed_sequence
    functions = [
        masking.and_masks(causal, lambda b, h, i, j: j % 2 == 0),
        masking.or_masks(causal, packed),
        masking.sliding_window_overlay(3),
        masking.or_masks(causal, masking.blockwise_overlay(PACKED % 2)),  # in pieces
        masking.and_masks(remapped(causal, PACKED.flip(1)), packed),
        remapped(causal, PACKED),
    ]
    make = masking.ALL_MASK_ATTENTION_FUNCTIONS["headwise"]
    for function in functions:
        mask = make(3, 11, 11, mask_function=function)
        assert type(mask) is torch.Tensor
        assert mask.equal(masking.eager_mask(3, 11, 11, mask_function=function))


@pytest.mark.parametrize(("queries", "keys", "forgotten"), [(11, 11, 0), (3, 11, 0), (2, 7, 4)])
def test_chunks_and_images_become_options(queries, keys, forgotten, calls):
    images = torch.tensor([[0, 0, 0, -1, -1, 1, 1, 2, 2, 2, 2], [-1] * 11, [-1] * 8 + [5, 5, -1]])
    functions = [masking.chunked_causal_mask_function(4, (LEFT_PADDED == 0).sum(1))]
    for text in (masking.causal_mask_function, masking.sliding_window_causal_mask_function(3)):
        functions.append(masking.or_masks(text, masking.blockwise_overlay(images)))
    q, k = torch.randn(3, 2, queries, 4), torch.randn(3, 2, keys, 4)
    for function in functions:
        given = {"q_offset": 11 - queries, "kv_offset": forgotten, "mask_function": function}
        mask = masking.ALL_MASK_ATTENTION_FUNCTIONS["headwise"](3, queries, keys, **given)
        output, _ = transformers.AttentionInterface()["headwise"](torch.nn.Module(), q, k, k, mask)
        scores = q @ k.mT / 2 + masking.eager_mask(3, queries, keys, **given)
        torch.testing.assert_close(output.transpose(1, 2), scores.softmax(-1) @ k)
    assert not set().union(*calls) & {"mask", "bias"}


def test_a_mask_that_a_model_changes_is_used_as_changed():
    x = torch.randn(1, 2, 5, 4)
    mask = masking.ALL_MASK_ATTENTION_FUNCTIONS["headwise"](1, 5, 5)
    mask[:, :, :, :] = 0
    output, _ = transformers.AttentionInterface()["headwise"](torch.nn.Module(), x, x, x, mask)
    torch.testing.assert_close(output.transpose(1, 2), (x @ x.mT / 2).softmax(-1) @ x)


def test_an_unknown_tensor_is_refused_by_name():
    x, attend = torch.randn(1, 2, 5, 4), transformers.AttentionInterface()["headwise"]
    with pytest.raises(ValueError, match="'indices'"):
        attend(torch.nn.Module(), x, x, x, None, indices=torch.arange(3))


def test_transformers_is_optional():
    code = "import sys; sys.modules['transformers'] = None; import headwise; print('imported'); "
    command = [sys.executable, "-c", code + "headwise.register_with_transformers()"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "imported\n" and "ModuleNotFoundError" in result.stderr
