"""Small networks of the kinds that lose whole units, each with an example. None needs a download."""

import torch
from torch import nn

from regrow.stateful import sparsify
from regrow.stateful.training.models import cnn, mlp, resnet


def block(inputs, outputs, kernel=3, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class Net(nn.Module):
    """The named ``layers``, and ``forward(self, x)``."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def mobile():
    """An inverted residual block, with a depthwise convolution and squeeze-and-excitation."""

    def forward(m, x):
        x = m.stem(x)
        wide = m.depthwise(m.expand(x))
        wide = wide * m.excite(m.squeeze(wide.mean((2, 3), keepdim=True)).relu()).sigmoid()
        return m.head((x + m.project(wide)).mean((2, 3)))

    return Net(
        forward,
        stem=block(3, 8),
        expand=block(8, 24, 1, activation=nn.Hardswish),
        depthwise=block(24, 24, groups=24, activation=nn.Sigmoid),
        squeeze=nn.Conv2d(24, 6, 1),
        excite=nn.Conv2d(6, 24, 1),
        project=block(24, 8, 1, activation=nn.Identity),
        head=nn.Linear(8, 5),
    )


def unet():
    def forward(m, x):
        top = m.down1(x)
        middle = m.down2(nn.functional.max_pool2d(top, 2))
        bottom = m.bottom(nn.functional.max_pool2d(middle, 2))
        middle = m.up2(torch.cat([m.widen(bottom), middle], 1))
        top = m.up1(torch.cat([top, nn.functional.interpolate(middle, scale_factor=2), x], 1))
        return m.head(top)

    return Net(
        forward,
        down1=block(3, 6),
        down2=block(6, 12),
        bottom=block(12, 16),
        widen=nn.ConvTranspose2d(16, 10, 2, 2),
        up2=block(22, 8),
        up1=block(17, 4),
        head=nn.Conv2d(4, 2, 1),
    )


def grouped():
    layers = block(3, 16, 1), block(16, 24, groups=4), block(24, 8, 1), nn.Conv2d(8, 2, 1)
    return nn.Sequential(*layers)


def transformer(kind, **settings):
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    eight_heads = {**sizes, "num_attention_heads": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    speech = {"layers": 1, "attention_heads": 8, "ffn_dim": 16}
    speech = {f"{stack}_{key}": size for stack in ("encoder", "decoder") for key, size in speech.items()}
    speech |= {"num_mel_bins": 4, "max_source_positions": 3, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
    experts = {**eight_heads, "num_key_value_heads": 8, "num_hidden_layers": 1, "intermediate_size": 24}
    experts |= {"num_local_experts": 3, "num_experts_per_tok": 2}
    t5 = {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    images = {"embedding_size": 8, "depths": [2, 1], "num_labels": 5}
    name, config = {
        "basic": ("ResNetForImageClassification", {**images, "hidden_sizes": [8, 16], "layer_type": "basic"}),
        "bottleneck": ("ResNetForImageClassification", {**images, "hidden_sizes": [16, 32]}),
        "bert": ("BertForSequenceClassification", {**sizes, "intermediate_size": 48}),
        "gpt2": ("GPT2LMHeadModel", {**sizes, "bos_token_id": 0, "eos_token_id": 0}),
        "llama": (
            "LlamaForCausalLM",
            {**sizes, "intermediate_size": 48, "num_attention_heads": 8, "num_key_value_heads": 4},
        ),
        "phi3": ("Phi3ForCausalLM", {**eight_heads, "intermediate_size": 48, "num_key_value_heads": 2}),
        "mixtral": ("MixtralForCausalLM", experts),
        "gpt_oss": ("GptOssForCausalLM", {**experts, "head_dim": 4}),
        "bigcode": ("GPTBigCodeForCausalLM", eight_heads),
        "t5": ("T5ForConditionalGeneration", {**eight_heads, **t5}),
        "whisper": ("WhisperForConditionalGeneration", {**eight_heads, "num_hidden_layers": 1, **speech}),
    }[kind]
    cls = getattr(transformers, name)
    return cls(cls.config_class(**{**config, **settings}))


NETWORKS = {
    "mlp": lambda: mlp((3, 8, 8), 5, hidden=(16, 12)),
    "cnn": lambda: cnn((3, 8, 8), 5, channels=(6, 8), hidden=(12,)),
    "resnet": lambda: resnet((3, 8, 8), 5, channels=(8, 16), blocks=2),
    "mobile": mobile,
    "unet": unet,
    "grouped": grouped,
}
LANGUAGE = ("bert", "gpt2", "llama")
KINDS = (*NETWORKS, "basic", "bottleneck", *LANGUAGE)


def example_for(kind, batch=2):
    return torch.randint(1, 50, (batch, 3 + batch)) if kind in LANGUAGE else torch.randn(batch, 3, 8, 8)


@torch.no_grad()
def as_if_trained(model):
    """Biases, gains and running statistics that are not 0 or 1, so that a unit which is only half masked shows."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.dim() == 1:
            tensor.uniform_(*((-0.5, 0.5) if name.endswith(("bias", "mean")) else (0.5, 1.5)))
    return model.eval()


def make(kind, **settings):
    torch.manual_seed(0)
    return as_if_trained(NETWORKS[kind]() if kind in NETWORKS else transformer(kind, **settings)), example_for(kind)


def mask_units(model, example, **settings):
    config = {"sparsity": 0.5, "pattern": "units", "example": example, **settings}
    return sparsify(model, torch.optim.SGD(model.parameters()), config)


@torch.no_grad()
def assert_same(model, other, x):
    outputs = [getattr(output, "logits", output) for output in (other(x), model(x))]
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-5)
