"""Tiny random mixtures of experts."""

import torch
from helpers.tiny import save_tiny
from safetensors.torch import load_file, save_file

SIZES = {"num_experts": 4, "moe_intermediate_size": 16}
MIXTURES = {
    "qwen3_moe": SIZES,
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {},
    "granitemoe": {"num_local_experts": 4},
    "qwen3_5_moe_text": {
        **SIZES,
        "shared_expert_intermediate_size": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "lfm2_moe": {**SIZES, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "moe"],
        "num_hidden_layers": 3,
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
    },
}


def save_mixture(path, kind="qwen3_moe", **changes):
    """A bias with which a router chooses is random too."""
    path = save_tiny(path, kind, **{"num_experts_per_tok": 2} | MIXTURES[kind] | changes)
    tensors = {key: t.clone() for key, t in load_file(f"{path}/model.safetensors").items()}
    for key, tensor in tensors.items():
        if key.endswith(("e_score_correction_bias", "expert_bias")):
            tensor.copy_(0.3 * torch.randn_like(tensor))
    save_file(tensors, f"{path}/model.safetensors", {"format": "pt"})
    return path
