"""Tiny Transformers models of several families, each with an example."""

import torch
import transformers

from regrow.stateful.model.inputs import Inputs
from tests.unit_networks import as_if_trained

TEXT = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}
GROUPED = {**TEXT, **SIZES, "num_attention_heads": 8, "num_key_value_heads": 2}
HALF = {"layers": 3, "attention_heads": 4, "ffn_dim": 48}
HALVES = {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in HALF.items()}
FAMILIES = {
    "bert": ("BertForSequenceClassification", {**TEXT, **SIZES}),
    "distilbert": (
        "DistilBertForSequenceClassification",
        {**TEXT, "dim": 32, "n_layers": 3, "n_heads": 4, "hidden_dim": 48},
    ),
    "gpt2": ("GPT2LMHeadModel", {**TEXT, "n_embd": 32, "n_layer": 3, "n_head": 4}),
    "llama": ("LlamaForCausalLM", {**GROUPED, "tie_word_embeddings": True}),
    "qwen2": ("Qwen2ForCausalLM", GROUPED),
    "qwen3": ("Qwen3ForCausalLM", {**GROUPED, "head_dim": 4}),
    "gemma2": ("Gemma2ForCausalLM", {**GROUPED, "num_hidden_layers": 4, "head_dim": 4}),
    "mixtral": ("MixtralForCausalLM", {**GROUPED, "num_local_experts": 2}),
    "vit": ("ViTForImageClassification", {**SIZES, "image_size": 8, "patch_size": 4}),
    "dinov2": ("Dinov2Model", {**SIZES, "hidden_size": 48, "mlp_ratio": 3, "image_size": 8, "patch_size": 4}),
    "swin": (
        "SwinModel",
        {"image_size": 8, "patch_size": 1, "embed_dim": 8, "depths": [4], "num_heads": [2], "window_size": 2},
    ),
    "resnet": ("ResNetForImageClassification", {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [3, 2]}),
    "t5": (
        "T5ForConditionalGeneration",
        {**TEXT, "d_model": 32, "d_kv": 4, "d_ff": 48, "num_layers": 3, "num_heads": 4, "decoder_start_token_id": 0},
    ),
    "bart": ("BartForConditionalGeneration", {**TEXT, **HALVES, "d_model": 32, "forced_eos_token_id": None}),
    "marian": ("MarianMTModel", {**TEXT, **HALVES, "d_model": 32, "decoder_start_token_id": 0}),
    "whisper": (
        "WhisperForConditionalGeneration",
        {
            **TEXT,
            **HALVES,
            **{"d_model": 32, "num_mel_bins": 6, "max_source_positions": 4, "decoder_start_token_id": 1},
        },
    ),
}


def family(kind, **changes):
    name, settings = FAMILIES[kind]
    cls = getattr(transformers, name)
    torch.manual_seed(0)
    model = as_if_trained(cls(cls.config_class(**settings | changes)))
    tokens = torch.randint(2, 50, (3, 5))
    inputs = {"input_ids": tokens, "pixel_values": torch.randn(3, 3, 8, 8), "input_features": torch.randn(3, 6, 8)}
    example = {model.main_input_name: inputs[model.main_input_name]}
    if model.config.is_encoder_decoder:
        example["decoder_input_ids"] = tokens[:, :4]
    return model, Inputs((), example)


def assert_same(model, other, example):
    torch.testing.assert_close(example.evaluate(other)[0], example.evaluate(model)[0], rtol=1e-4, atol=1e-5)
