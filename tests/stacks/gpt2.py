"""A GPT-2 small enough for a test, made from a config."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

CONTEXT = 16
MATRICES = [
    f"transformer.h.{block}.{layer}.weight"
    for block in range(2)
    for layer in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
]


def tiny_gpt2(seed=0, vocabulary=32):
    torch.manual_seed(seed)
    sizes = {"vocab_size": vocabulary, "n_positions": CONTEXT, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
