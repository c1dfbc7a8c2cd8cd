"""Real chat templates on tiny models, and an engine that says what it is told to."""

import re
from importlib.util import find_spec
from pathlib import Path

from helpers.tiny import VOCABULARY, make_tokenizer, save_tiny

from ramet.launch.local import ModelSetup
from ramet.rollout.mix import open_mix
from ramet.rollout.worker import collect
from ramet.trainer.objects import using_objects
from ramet.types import Completion, GroupRequest, Problem, Stream

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
ENDS = [
    *("<|im_end|>", "<|eot_id|>", "<turn|>", "<|tool_response>", "<end_of_turn>", "<|eot|>"),
    *("<|return|>", "<|call|>", "<|observation|>", "</assistant>", "</s>", "<|END_OF_TURN_TOKEN|>"),
    *("<|content_model_end_sampling|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
]
FAMILY_ENDS = {"phi": ["<|end|>"], "glm": ["<|user|>"]}
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def tokenizer_with_template(name):
    """With one of the templates that TRL ships, whose marks become special tokens, and its ends."""
    template = (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer = make_tokenizer(template)
    ends = [end for end in [*ENDS, *FAMILY_ENDS.get(name[:3], [])] if end in template]
    marks = re.findall(r"<\|[\w\"]+\|?>|<\w+\|>|<(?:start|end)_of_turn>", template)
    tokenizer.add_special_tokens({"additional_special_tokens": sorted({*marks, *ends})})
    tokenizer.add_tokens([tag for tag in TAGS if tag in template])
    return tokenizer, [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(ends)]


def save_with_template(path, name, kind="llama"):
    tokenizer, ends = tokenizer_with_template(name)
    sizes = {"vocab_size": VOCABULARY + 32, "max_position_embeddings": 4096}
    save_tiny(path, kind, generation={"eos_token_id": ends}, **sizes)
    tokenizer.save_pretrained(path)
    return str(path)


class Scripted:
    """A `Generator` whose replies come from `say(episode, turn)`. It notes what each has read."""

    name, generated = "scripted", 0

    def __init__(self, say):
        self.say, self.waiting, self.turns = say, {}, {}

    def add_request(self, id, prompt, params):
        turns = self.turns.setdefault(id, [])
        tokens = tuple(self.say(id, len(turns)))[: params.max_tokens]
        turns.append((prompt + params.history, tokens))
        self.waiting[id] = Completion(tokens, (-1.0,) * len(tokens), 1.0, False)

    def step(self):
        finished, self.waiting = self.waiting, {}
        return finished

    def sleep(self):
        pass


def play(path, replies, settings=(), *, row=(), groups=1):
    """Returns the groups, each episode's (context, sampled tokens) by turn, and the chat format.

    `replies(episode, turn)` is text, which is then ended as the template ends it, or tokens.
    """
    usual = {"model": path, "rollout.samples": 2, "rollout.max_tokens": 600, "device": "cpu"}
    with using_objects(usual | dict(settings), {}) as config, open_mix(config) as mix:
        setup = ModelSetup(config, mix)
        chat = setup.renderers[""].chat

        def say(episode, turn):
            if not isinstance(reply := replies(episode, turn), str):
                return reply
            return (*chat.encode(reply), chat.frame.turn_end or 0)

        engine, task = Scripted(say), "environment" if config.task.opener() else "custom"
        problem = Problem("p", {"question": "Well?", **dict(row)}, kind=task)
        requests = [GroupRequest(problem, Stream.TRAIN, n) for n in range(groups)]
        graded = collect(setup.build_rollouts(engine)[Stream.TRAIN], requests)
        return mix.settle(graded), engine.turns, chat
