"""Saves a random model of about 100M weights, with SmolLM2's tokenizer, for step_speed.py to time.

python benchmarks/random_models.py qwen3_5 FOLDER
"""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {
    # Qwen3.5-0.8B at half its width and with 16 of its 24 layers. Heads keep their size.
    "qwen3_5": {
        "model_type": "qwen3_5_text",
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_hidden_layers": 16,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    # Qwen3-30B-A3B at a quarter of its width, with 7 layers and a quarter of its experts.
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "hidden_size": 512,
        "moe_intermediate_size": 192,
        "num_experts": 32,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 7,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 128,
    },
}


def save_random(name: str, folder: str) -> int:
    """Returns how many weights it has."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = AutoConfig.for_model(
        **MODELS[name],
        vocab_size=len(tokenizer),
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("folder")
    arguments = parser.parse_args()
    print(f"{save_random(arguments.name, arguments.folder) / 1e6:.0f}M weights")
