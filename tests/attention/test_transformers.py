"""Tiny Hugging Face models with random weights, against their own attention."""

import copy
from unittest import mock

import pytest
import torch

from sparsekit.attention import BlockMask, register_with_transformers
from tests.helpers import HAS_GPU

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

register_with_transformers()

DEVICE = "cuda" if HAS_GPU else "cpu"
SIZES = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2, "pad_token_id": 0}
DECODER = {"num_key_value_heads": 2, "head_dim": 16, "bos_token_id": None, "eos_token_id": None}
MODELS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 20},
    "gemma3_text": DECODER
    | {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": DECODER | {"sliding_window": 20, "num_local_experts": 2, "num_experts_per_tok": 1},
    "gemma2": DECODER,
    "bert": {},
    "deberta-v2": {},
    "doge": DECODER,
}
LENGTH = 150
ZEROS = torch.zeros(2, 1, LENGTH, LENGTH)
PADDING = {
    "none": slice(0),
    "left": slice(135),
    "right": slice(100, None),
    "holes": slice(5, 140, 3),
}


def models(name, **changes):
    """One with our attention, and a copy with the best of its own."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | MODELS[name] | changes)
    kind = (
        transformers.AutoModelForMaskedLM if "bert" in name else transformers.AutoModelForCausalLM
    )
    ours = kind.from_config(config, attn_implementation="sparsekit").to(DEVICE).eval()
    theirs = copy.deepcopy(ours)
    theirs.set_attn_implementation("eager" if name in ("gpt_oss", "gemma2") else "sdpa")
    assert (ours.config._attn_implementation, ours.config is theirs.config) == ("sparsekit", False)
    return ours, theirs


def batch(padding="none"):
    tokens = torch.randint(1, 50, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    present = torch.ones_like(tokens)
    present[1, PADDING[padding]] = 0
    return {"input_ids": tokens.to(DEVICE), "attention_mask": present.to(DEVICE)}


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "padding"),
    [*(("gemma3_text", each) for each in PADDING), ("gpt_oss", "left"), ("bert", "holes")],
)
def test_logits_and_gradients_without_a_dense_mask(name, padding):
    given, pair = batch(padding), models(name)
    with mock.patch.object(BlockMask, "from_dense", side_effect=AssertionError):
        logits = [model(**given).logits[given["attention_mask"] == 1] for model in pair]
    assert_close(*logits)
    for each in logits:
        each.square().mean().backward()
    assert_close(*([p.grad for p in model.parameters()] for model in pair))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("name", "padding", "beams"),
    [("llama", "left", 2), ("mistral", "none", 1), ("gemma3_text", "left", 1)],
)
def test_generation(name, padding, beams, cache):
    options = {"max_new_tokens": 8, "num_beams": beams, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    ours, theirs = (model.generate(**batch(padding), **options) for model in models(name))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.logits, theirs.logits)


@pytest.mark.parametrize("has_bounds", [False, True])
def test_packed_sequences_stay_apart(has_bounds):
    """With a cache, transformers does not look for them in the positions."""
    tokens, (ours, theirs) = batch()["input_ids"][:1], models("mistral")
    positions = torch.cat([torch.arange(60), torch.arange(90)]).to(DEVICE)[None]
    given = {"cu_seq_lens_q": torch.tensor([0, 60, 150])} if has_bounds else {"use_cache": False}
    packed = ours(tokens, position_ids=positions, **given).logits
    assert_close(packed[:, 60:], theirs(tokens[:, 60:]).logits)


@pytest.mark.parametrize("is_added", [False, True])
def test_a_callers_own_mask(is_added):
    keep = (torch.rand(2, 1, LENGTH, LENGTH) < 0.3) | torch.eye(LENGTH, dtype=bool)
    mask = (torch.where(keep, 0, torch.finfo().min) if is_added else keep).to(DEVICE)
    assert_close(*(model(batch()["input_ids"], mask).logits for model in models("llama")))


@pytest.mark.parametrize(
    ("name", "changes", "given", "words"),
    [
        ("llama", {"attention_dropout": 0.1}, {}, "LlamaAttention passes dropout"),
        ("gemma2", {}, {}, "passes softcap"),
        ("llama", {}, {"output_attentions": True}, "passes output_attentions"),
        ("llama", {}, {"attention_mask": ZEROS + 1}, "no bias"),
        ("llama", {}, {"attention_mask": ZEROS.clone().requires_grad_()}, "is learnt"),
        ("llama", {}, {"cu_seq_lens_q": torch.tensor([0, 150, 300])}, "across batch items"),
        ("doge", {}, {}, r"reads attention_mask\.dtype"),
        ("deberta-v2", {}, {}, "DebertaV2ForMaskedLM has attention of its own"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(name, changes, given, words):
    with pytest.raises(NotImplementedError, match=words):
        models(name, **changes)[0].train()(**batch() | given)


def test_a_layer_that_does_not_say_whether_it_is_causal_is_refused():
    attend, x = transformers.AttentionInterface()["sparsekit"], torch.ones(1, 1, 2, 2)
    with pytest.raises(NotImplementedError, match="neither a mask nor is_causal"):
        attend(torch.nn.Module(), x, x, x, None)
