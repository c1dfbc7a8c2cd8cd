"""The model card of an exported policy: how to use it, its held-out scores and its settings."""

import json
import os
import re
from itertools import chain
from pathlib import Path

from ramet.config import Config
from ramet.config.load import flatten
from ramet.config.run import SCRATCH
from ramet.launch.shipping import locations, relocate
from ramet.metrics.console import escape_control
from ramet.metrics.rollouts import strip_prefix
from ramet.metrics.summary import score_tables
from ramet.runs.policies import SavedPolicy
from ramet.types import Stage
from ramet.utils.redact import hide_folders

EXAMPLE = """\
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

folder = {name!r}
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder)
messages = [{{"role": "user", "content": "Your question, worded as in training"}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**inputs, generation_config=GenerationConfig.from_pretrained(folder))
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
PICTURE_EXAMPLE = """\
from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig

folder = {name!r}
processor = AutoProcessor.from_pretrained(folder)
model = AutoModelForImageTextToText.from_pretrained(folder)
parts = [{{"type": "image", "path": "picture.png"}}, {{"type": "text", "text": "Your question"}}]
inputs = processor.apply_chat_template(
    [{{"role": "user", "content": parts}}],
    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
)
output = model.generate(**inputs, generation_config=GenerationConfig.from_pretrained(folder))
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
LEFT_OUT = ("out", "log.", "cluster.address", "judge.base_url", "warmstart.reuse")


def model_card(saved: SavedPolicy, name: str, *, is_adapter: bool) -> str:
    """A card may be published, so it has none of the data and no absolute path."""
    config, info = saved.run.config(), saved.run.info() or {}
    paths = filter(os.path.isabs, chain(*locations(config).values()))
    shown = relocate(config, {path: Path(path).name for path in paths})
    base = shown.model
    head = [f"library_name: {'peft' if is_adapter else 'transformers'}"]
    has_tower = saved.tower() != "off"
    pipeline, example = (
        ("image-text-to-text", PICTURE_EXAMPLE) if has_tower else ("text-generation", EXAMPLE)
    )
    head += [f"pipeline_tag: {pipeline}", f"tags: [ramet, {config.algorithm.name}]"]
    if base == config.model and not base.startswith(SCRATCH):  # It is a name on the Hub.
        head.append(f"base_model: {json.dumps(base)}")
    when = saved.name if saved.step is None else f"step {saved.step}"
    what = "a LoRA adapter, which needs peft, for" if is_adapter else "a fine-tuned version of"
    parts = [
        "\n".join(["---", *head, "---"]),
        f"# {_inline(name)}",
        f"This is {what} {_inline(base)}. It was trained with {config.algorithm.name} in ramet "
        f"{info['versions']['ramet']}, and is the policy after {when}.",
        "## Use",
        f"```python\n{example.format(name=name)}\n```",
    ]
    if config.tasks:
        parts.append(
            "It was trained on several tasks. Where those differ in their system prompt or the "
            "start of their replies, the chat template has neither: see the settings below."
        )
    parts += ["## Held-out scores", *_scores(saved, config)]
    parts += ["## Settings", "These are the ones that are not ramet's defaults.", _settings(shown)]
    return "\n\n".join(parts) + "\n"


def _scores(saved: SavedPolicy, config: Config) -> list[str]:
    row = next((row for row in saved.run.metrics() if row["step"] == saved.step), {})
    scores = strip_prefix("eval", row)
    earlier = [stage for stage in saved.run.stages() if "step" not in stage.name]
    if saved.model == saved.run.best:  # Only the problems that it was not chosen on can score it.
        scores = json.loads((saved.run.best / "best.json").read_bytes()).get("scores")
        earlier = []
    if not scores:
        return ["This policy was not evaluated during the run, or only to choose it."]
    parts = []
    for title, rows in score_tables([*earlier, Stage("this model", scores, [])], {}).items():
        lines = [f"| {' | '.join(map(_inline, cells))} |" for cells in rows]
        lines.insert(1, "|---" * len(rows[0]) + "|")
        parts += [title, "\n".join(lines)]
    samples, temperature = config.eval.samples, config.eval.temperature
    note = f"Each problem had {samples} samples at temperature {temperature:g}."
    if any("pass@" in name for name in scores):
        note += " pass@k is the chance that at least one of k is correct."
    if config.lora.quantize != "off":
        note += " The base was in 4 bits."
    return [*parts, note]


def _settings(config: Config) -> str:
    """Indented, so that Markdown shows them and does not act on them."""
    changed = {"model": config.model} | flatten(config.model_dump(exclude_defaults=True))
    lines = (f"    {k} = {json.dumps(v)}" for k, v in changed.items() if not k.startswith(LEFT_OUT))
    return escape_control(hide_folders("\n".join(lines)))  # A path may be among task.options too.


def _inline(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", " ".join(escape_control(text).split()))
