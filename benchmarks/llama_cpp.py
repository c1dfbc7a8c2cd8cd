"""llama.cpp's side of step_speed.py, run in TRL's environment: reads job.json, writes llama.json.

Its benchmark feeds random tokens and samples nothing, so the model needs only the right shape.
It is in fp32.
"""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoConfig


def write_model(name: str, path: Path) -> None:
    config, writer = AutoConfig.from_pretrained(name), gguf.GGUFWriter(path, "llama")
    width, inner = config.hidden_size, config.intermediate_size
    keys = width // config.num_attention_heads * config.num_key_value_heads
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    layer = {"attn_norm": [width], "attn_q": [width, width], "attn_output": [width, width]}
    layer |= {"attn_k": [keys, width], "attn_v": [keys, width], "ffn_norm": [width]}
    layer |= {"ffn_gate": [inner, width], "ffn_up": [inner, width], "ffn_down": [width, inner]}
    shapes = {"token_embd": [config.vocab_size, width], "output_norm": [width]}
    for index in range(config.num_hidden_layers):
        shapes |= {f"blk.{index}.{part}": shape for part, shape in layer.items()}
    draw = np.random.default_rng(0)
    for part, shape in shapes.items():
        writer.add_tensor(f"{part}.weight", 0.02 * draw.standard_normal(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(program: str, folder: Path) -> None:
    """Keeps the faster of two ways to run it, and charges it for reading each prompt once."""
    job, model = json.loads((folder / "job.json").read_text()), folder / "model.gguf"
    write_model(job["model"], model)
    rows, length = job["prompts"] * job["samples"], job["prompt_tokens"]
    command = [program, "-m", model, "-t", torch.get_num_threads(), "--output-format", "jsonl"]
    command += ["-npp", length, "-ntg", job["max_tokens"], "-npl", rows]
    command += ["-c", rows * (length + job["max_tokens"] + 256), "-pps"]
    timings = []
    for attention in (["-fa", "on", "-kvu"], ["-fa", "off"]):
        flags = [*map(str, command), *attention]
        output = subprocess.run(flags, capture_output=True, text=True, check=True).stdout
        [row] = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        timings.append(job["prompts"] * row["t_pp"] + row["t_tg"])
    result = {"seconds": min(timings), "tokens": rows * job["max_tokens"], "each": timings}
    (folder / "llama.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
