"""Times a step on a random model of Qwen2.5-1.5B's shape. It downloads nothing."""

import argparse
import tempfile

import torch
from growth import measure
from transformers import AutoConfig, AutoModelForCausalLM

SHAPE = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    for name, default in {"layers": 28, "prompts": 16, "samples": 8, "tokens": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    config = AutoConfig.for_model("qwen2", num_hidden_layers=options.layers, **SHAPE)
    with tempfile.TemporaryDirectory() as folder:
        with torch.device(options.device):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        measure(folder, options.samples, options.tokens, options.prompts, options.device)
