"""Tiny random models that read pictures, their processors, and stock transformers' results."""

import random
from importlib.util import find_spec

import pytest
import torch
import transformers
from helpers.tiny import BOS, CPU, DELTA_NET, EOS, MIXED, make_tokenizer
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from ramet.config.run import VisionConfig
from ramet.models.loading import NO_LORA, load_policy, read_model_info
from ramet.models.vision import Vision
from ramet.pictures import IMAGE, Picture
from ramet.rollout.chat_format import ChatFormat, choose_frame

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m['role'] }}]{% for part in m['content'] %}"
    "{% if part['type'] == 'image' %}PICTURE{% else %}{{ part['text'] }}{% endif %}{% endfor %}"
    "<eos>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
"""Like LLaVA's, it shows nothing of a content that is not a list of parts."""
QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.2}
SIGLIP = TOWER | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}


def _with_tokens(tokens, **named):
    tokenizer = make_tokenizer(None)
    tokenizer.add_special_tokens({"extra_special_tokens": [*tokens, *named.values()]})
    tokenizer._set_model_specific_special_tokens(named)
    return tokenizer


def _idefics3(text):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer = _with_tokens([*marks, *tiles])
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    template = TEMPLATE.replace("PICTURE", "<image>")
    processor = transformers.Idefics3Processor(images, tokenizer, 4, chat_template=template)
    settings = {"text_config": text | {"model_type": "llama"}, "vision_config": SIGLIP}
    token = tokenizer.convert_tokens_to_ids("<image>")
    return processor, settings | {"scale_factor": 2, "image_token_id": token}


def _gemma3(text):
    named = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    tokenizer = _with_tokens([], **named)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # A picture's merge with others.
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    template = TEMPLATE.replace("PICTURE", "{{ '\\n' }}<boi>")
    processor = transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=16)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(t) for name, t in named.items()}
    settings = {"text_config": MIXED | text, "vision_config": SIGLIP | {"vision_use_head": False}}
    # With a tied head, its scaled embeddings would make it repeat the last token for certain.
    settings["text_config"] |= {"tie_word_embeddings": False}
    return processor, settings | ids | {"mm_tokens_per_image": 16, "tie_word_embeddings": False}


def _qwen(text, tower=(), rotary=1.0):
    tokenizer = _with_tokens([], **QWEN_TOKENS)
    size = {"shortest_edge": 16 * 16, "longest_edge": 48 * 48}
    images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4)
    template = TEMPLATE.replace("PICTURE", "<|vision_start|><|image_pad|><|vision_end|>")
    kind = transformers.Qwen3VLProcessor if tower else transformers.Qwen2_5_VLProcessor
    videos = transformers.Qwen2VLVideoProcessor() if find_spec("torchvision") else None
    if videos and tower:
        videos = transformers.Qwen3VLVideoProcessor()
    processor = kind(images, tokenizer, videos, chat_template=template)
    quarter = text["head_dim"] // 8
    rope = {"rope_type": "default", "rope_theta": 10.0, "partial_rotary_factor": rotary}
    rope["mrope_section"] = [2 * quarter, quarter, quarter]
    rope |= {"mrope_interleaved": True} if tower else {}  # Only vLLM reads this.
    vision = TOWER | {"depth": 2, "num_heads": 2, "patch_size": 4, "window_size": 16}
    vision |= {"out_hidden_size": text["hidden_size"], "fullatt_block_indexes": [1], **dict(tower)}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(t) for name, t in QWEN_TOKENS.items()}
    return processor, {
        "text_config": text | {"rope_parameters": rope},
        "vision_config": vision,
    } | ids


FAMILIES = {
    "idefics3": _idefics3,
    "gemma3": _gemma3,
    "qwen2_5_vl": _qwen,
    "qwen3_vl": lambda text: _qwen(text, {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_5": lambda text: _qwen(DELTA_NET | text, {"num_position_embeddings": 64}),
}


@pytest.fixture
def without_video(monkeypatch):
    """Qwen's processors also have one for video, which needs torchvision."""
    for kind in (transformers.Qwen2_5_VLProcessor, transformers.Qwen3VLProcessor):
        monkeypatch.setattr(
            kind, "get_attributes", staticmethod(lambda: ["image_processor", "tokenizer"])
        )


def save_vlm(path, family="idefics3", **changes):
    text = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    text |= {
        "initializer_range": 0.2,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": EOS,
    }
    processor, settings = FAMILIES[family](text | {"vocab_size": 320} | changes)
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **settings, initializer_range=0.2, pad_token_id=EOS)
    model = AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # It starts at 0, and would hide the picture.
            weight.data.normal_(std=0.2)
    model.save_pretrained(path)
    if family == "gemma3":  # As the published files name them.
        stored = load_file(file := f"{path}/model.safetensors")
        renamed = {
            k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in stored.items()
        }
        save_file(renamed, file, {"format": "pt"})
    processor.save_pretrained(path)
    return str(path)


def noise(seed, size=(40, 24)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def stock_vlm(path):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return AutoModelForImageTextToText.from_pretrained(path, **options).eval()


def stock_inputs(path, messages):
    """For messages whose contents are lists of texts and images."""

    def part(value):
        kind = "text" if isinstance(value, str) else "image"
        return {"type": kind, kind: value}

    shown = [{"role": role, "content": [*map(part, parts)]} for role, parts in messages]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    processor = AutoProcessor.from_pretrained(path)
    return dict(processor.apply_chat_template(shown, return_tensors="pt", **options))


def stock_logprobs(model, inputs, completion):
    """Of the completion's tokens after a prompt that the stock processor has made."""
    prompt, more = inputs["input_ids"], torch.tensor([completion])
    added = {"input_ids": more, "attention_mask": torch.ones_like(more)}
    whole = {
        name: torch.cat([value, added.get(name, torch.zeros_like(more))], 1)
        if value.shape == prompt.shape
        else value
        for name, value in inputs.items()
    }
    logits = model(**whole, use_cache=False).logits[0, prompt.shape[1] - 1 : -1]
    return logits.log_softmax(-1).gather(1, more.T)[:, 0]


def load_vlm(path, tower="frozen", lora=NO_LORA, **options):
    """The policy, and what makes the tokens of a user's message of texts and images."""
    config = VisionConfig(tower=tower)
    info = read_model_info(path, vision=config)
    chat = ChatFormat(info, choose_frame(info, "chat", {}))

    def tokens(parts):
        text = "".join(part if isinstance(part, str) else IMAGE for part in parts)
        pictures = [Picture.of(part) for part in parts if not isinstance(part, str)]
        return chat.prompt([{"role": "user", "content": text, "images": pictures}], "").token_ids

    vision = Vision.of(info.processor, config)
    return load_policy(path, CPU, lora, vision=vision, **options), tokens
