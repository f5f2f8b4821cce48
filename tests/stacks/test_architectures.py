"""Tiny Transformers models. What a forward pass does with each parameter says whether it is a weight, and its axes."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from regrow.stateful import Adam, Static, dense_state_dict, sparsify, to_sparse_layers
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("error::regrow.pure.SparsityWarning")
aten = torch.ops.aten
BODY = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**BODY, "vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {**LLAMA, "num_local_experts": 2, "num_experts_per_tok": 2}
IMAGE = {**BODY, "image_size": 16, "patch_size": 4}
SPEECH = {**BODY, "conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (4, 2), "num_conv_pos_embeddings": 4}
SPEECH |= {"num_conv_pos_embedding_groups": 2}
SEQ2SEQ = {"vocab_size": 32, "d_model": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
for side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
MODELS = {
    "bert": TEXT,
    "gpt2": {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2},
    "llama": LLAMA,
    "t5": {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2},
    "bart": SEQ2SEQ,
    "xlnet": {"vocab_size": 32, "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 24},
    "convbert": {**TEXT, "embedding_size": 16, "num_groups": 2},
    "ibert": TEXT,
    "vit": IMAGE,
    "deit": IMAGE,
    "beit": {**IMAGE, "use_relative_position_bias": True},
    "dinov2_with_registers": IMAGE,
    "yolos": {**IMAGE, "image_size": [16, 16], "num_detection_tokens": 3},
    "siglip_vision_model": IMAGE,
    "swin": {"image_size": 16, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2},
    "swinv2": {"image_size": 16, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2},
    "convnextv2": {"num_stages": 1, "hidden_sizes": [8], "depths": [1]},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]},
    "wav2vec2": SPEECH,
    "wavlm": SPEECH,
    "wav2vec2-conformer": SPEECH,
    "whisper": {**SEQ2SEQ, "num_mel_bins": 8, "max_source_positions": 4, "decoder_start_token_id": 1},
    "mamba": {"vocab_size": 32, "hidden_size": 16, "state_size": 4, "num_hidden_layers": 1},
    "mamba2": {**TEXT, "num_heads": 4, "head_dim": 8, "state_size": 4, "n_groups": 1, "chunk_size": 4},
    "rwkv": {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2},
    "recurrent_gemma": {**LLAMA, "num_hidden_layers": 3, "lru_width": 16},
    "mixtral": EXPERTS,
    "gpt_oss": EXPERTS,
    "llama4_text": {**EXPERTS, "intermediate_size_mlp": 24},
    "qwen3_moe": {**LLAMA, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    "jetmoe": {
        **{key: EXPERTS[key] for key in EXPERTS if "head" not in key},
        "num_key_value_heads": 2,
        "kv_channels": 4,
    },
}


def tiny(kind, cls=transformers.AutoModel, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**MODELS[kind], **settings})
    return cls.from_config(config, experts_implementation="eager").eval()


def inputs_of(model):
    tokens = torch.arange(3, 9)[None]
    shapes = {"pixel_values": (1, 3, 16, 16), "input_values": (1, 64), "input_features": (1, 8, 8)}
    name = model.main_input_name
    inputs = {name: torch.randn(shapes[name]) if name in shapes else tokens}
    return {**inputs, "decoder_input_ids": tokens} if model.config.is_encoder_decoder else inputs


class Products(TorchDispatchMode):
    """Notes which parameters enter a matrix product or a convolution, and their nonzeros with the inputs last."""

    def __init__(self, model):
        super().__init__()
        self.names = {param.untyped_storage().data_ptr(): name for name, param in model.named_parameters()}
        self.kept_alive, self.runs = [], {}

    def name_of(self, tensor):
        return self.names.get(tensor.untyped_storage().data_ptr())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, op = func(*args, **kwargs or {}), func.overloadpacket
        if op in (aten.clone, aten.index) and (name := self.name_of(args[0])) and args[0].dim() > 1:
            self.kept_alive.append(result)
            self.names[result.untyped_storage().data_ptr()] = name
        elif op is aten.convolution:
            self.note(args[1], 0 if args[6] else 1)
        elif op in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
            self.note(args[-1], -2)
            self.note(args[-2], -1)
        return result

    def note(self, operand, inputs):
        if name := self.name_of(operand):
            self.runs.setdefault(name, []).append(operand.movedim(inputs, -1) != 0)


@pytest.mark.parametrize("kind", MODELS)
def test_just_the_weights_are_sparse_and_along_their_inputs(kind):
    model = tiny(kind)
    for param in model.parameters():
        torch.nn.init.uniform_(param, 0.01, 0.02)
    names = set(Static(model, 0.0).masks())
    odd = [name for name in names if model.get_parameter(name).shape[1] % 2 and "experts" not in name]
    Static(model, None, pattern="1:2", exclude=odd)
    for module in model.modules():
        if torch.nn.utils.parametrize.is_parametrized(module):
            torch.nn.utils.parametrize.remove_parametrizations(module, "weight")
    names = {name.replace("parametrizations.weight.original1", "weight") for name in names}
    with Products(model) as seen:
        assert all(one.isfinite().all() for one in tree_leaves(model(**inputs_of(model))[0]))
    if kind == "wav2vec2-conformer":
        names.remove("encoder.pos_conv_embed.conv.weight")  # it is never called
    # A learned query is multiplied too, but it is the layer's input.
    assert names == {name for name in seen.runs if not name.endswith(("probe", "embed_positions.weight"))}
    for name in names - set(odd):
        run = 16 if name.endswith("rel_attn.o") else 2  # einsum takes the heads' inputs in an order of its own
        assert all((used.unflatten(-1, (-1, run)).sum(-1) == run // 2).all() for used in seen.runs[name]), name


def test_the_report_counts_the_experts_that_a_token_visits():
    model = tiny("mixtral", num_local_experts=8)
    report = Static(model, 0.5).report(torch.arange(6)[None])
    assert report["layers.0.mlp.experts.down_proj"].dense_multiply_adds == 6 * 2 * 16 * 24


@pytest.mark.parametrize("part", ["", "bert.encoder"])
def test_save_pretrained_round_trips_sparse_layers(part, tmp_path):
    model = tiny("bert", transformers.AutoModelForMaskedLM)
    assert to_sparse_layers(model.get_submodule(part), 0.8, force=True).converted
    model.save_pretrained(tmp_path)
    loaded, problems = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values())
    assert_same(dict(loaded.state_dict()), dict(dense_state_dict(model)))
    assert any(name.endswith(".values") for name in model.state_dict())


@pytest.mark.parametrize("steps", [2, 3], ids=["with weights just grown", "between updates"])
def test_what_save_pretrained_wrote_loads_into_sparse_layers(steps, tmp_path):
    from safetensors.torch import load_file

    config = {"algorithm": "set", "sparsity": 0.8, "update": {"freq": 2}}
    model, other = tiny("llama"), tiny("llama")
    to_sparse_layers(model, config, force=True)
    to_sparse_layers(other, {**config, "seed": 1}, force=True)
    optimizer = sparsify(model, Adam(model.parameters()), config)
    for _ in range(steps):
        model(**inputs_of(model))[0].sin().sum().backward()
        optimizer.step()
    model.save_pretrained(tmp_path)
    other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same(dict(other.state_dict()), dict(model.state_dict()))
    assert_same(dict(type(model).from_pretrained(tmp_path).state_dict()), dict(dense_state_dict(model)))
    with pytest.raises(RuntimeError, match="do not fit a sparse layer.*before to_sparse_layers"):
        other.load_state_dict(tiny("llama").state_dict())
