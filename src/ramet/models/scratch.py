"""Small models with random weights, which a run names as scratch:LAYERSxWIDTH."""

import re
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ramet.config.run import SCRATCH
from ramet.errors import UsageError

HEAD_DIM = 32
MOST_LAYERS, MOST_WIDTH = 24, 1024
CONTEXT = 2048
END = "<end>"


def scratch_folder(name: str) -> Path:
    """The model's folder in the Hugging Face cache. It is written when it is first asked for.

    Its weights are the same whatever the run's seed is, as those of a pretrained model are.
    """
    layers, width = _shape(name)
    home = cached_assets_path("ramet", "scratch", f"{layers}x{width}")
    folder = home / "model"
    with FileLock(home / ".lock"):
        if not folder.exists():
            _write(home / "partial", layers, width)
            (home / "partial").rename(folder)
    return folder


def _shape(name: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", name.removeprefix(SCRATCH))
    layers, width = map(int, match.groups()) if match else (0, 0)
    if not (0 < layers <= MOST_LAYERS and 0 < width <= MOST_WIDTH) or width % HEAD_DIM:
        raise UsageError(
            f"{name!r} is no model size. Write scratch:LAYERSxWIDTH, such as scratch:4x256, with "
            f"up to {MOST_LAYERS} layers and a width that is a multiple of {HEAD_DIM}, up to "
            f"{MOST_WIDTH}."
        )
    return layers, width


def _write(folder: Path, layers: int, width: int) -> None:
    """A Llama with a token for each byte, so that it can read any text."""
    symbols = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    wrap: Any = PreTrainedTokenizerFast
    wrap(tokenizer_object=core, eos_token=END, pad_token=END).save_pretrained(folder)
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(symbols),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // HEAD_DIM,
        max_position_embeddings=CONTEXT,
        bos_token_id=None,
        eos_token_id=0,
    )
    auto: Any = AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        auto.from_config(config, dtype=torch.float32).save_pretrained(folder)
