"""What the models of Transformers, and those that are written like them, call their arguments and attributes."""

from torch import nn

ATTENTION_MASKS = ("attention_mask", "decoder_attention_mask", "encoder_attention_mask")  # 0 is padding
IGNORED_LABEL = -100  # also torch's default ignore_index
HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
HEAD_WIDTHS = ("all_head_size", "split_size", "inner_dim", "attn_dim", "embed_dim", "q_size")  # of all heads together
KEY_VALUE_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "kv_heads")
KEY_VALUE_WIDTHS = ("kv_dim", "kv_size")
QUERIES_PER_KEY = ("num_key_value_groups", "num_queries_per_kv", "n_rep")


def is_cache(value: object) -> bool:
    """Whether ``value`` holds the keys and values of earlier tokens."""
    return any(cls.__name__ == "Cache" or "get_seq_length" in vars(cls) for cls in type(value).__mro__)


def is_encoder_decoder(model: nn.Module) -> bool:
    """Whether the model's ``labels`` belong to a sequence of their own."""
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)
