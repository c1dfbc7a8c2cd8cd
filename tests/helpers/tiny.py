"""Tiny random models, a byte-level tokenizer for them, and naive computations to compare with."""

import json
from dataclasses import replace
from itertools import product

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from ramet import load_config
from ramet.inference.base import Distribution, Limits, SamplingParams
from ramet.inference.engine import Engine
from ramet.inference.transformers import TransformersEngine
from ramet.learner.build import build_learner
from ramet.learner.microbatch import MicroBatchRunner
from ramet.models.lm_head import LogprobOptions
from ramet.models.loading import load_policy
from ramet.types import (
    Completion,
    Example,
    Group,
    GroupRequest,
    GroupSampling,
    Problem,
    Prompt,
    Rollout,
    Stream,
    Trajectory,
    Verdict,
)

CPU = torch.device("cpu")
SPECIAL = ["<eos>", "<bos>", "<turn>", "<think>", "</think>"]
EOS, BOS, TURN = 0, 1, 2
VOCABULARY = 256 + len(SPECIAL)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m['role'] }}]{{ m['content'] }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
THINKING_TEMPLATE = TEMPLATE.replace(
    "[assistant]",
    "[assistant]<think>{% if enable_thinking is false %}</think>{% endif %}",
)

MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAST = {
    "llama": {},
    "qwen2": {**MIXED, "use_sliding_window": True},
    "qwen3": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {**MIXED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {**MIXED, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.4, "embedding_multiplier": 2.0},
    "gpt_oss": {**MIXED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "cohere": {"logit_scale": 0.5},
    "gpt2": {},
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
HYBRID = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": {
        **DELTA_NET,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 12,
        "ssm_state_size": 8,
        "n_groups": 2,
    },
}
STOCK = {"bloom": {}}


def thorough(value):
    """A parameter that only `make test-all` tries."""
    return pytest.param(value, marks=pytest.mark.thorough)


def make_tokenizer(template=TEMPLATE, *, reverse=False):
    symbols = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<eos>",
        chat_template=template,
    )


def save_tiny(path, kind="llama", *, template=TEMPLATE, dtype=None, generation=(), **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    if kind not in ("gpt2", "bloom"):
        settings |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        kind, **settings | (FAST | HYBRID | STOCK).get(kind, {}) | changes
    )
    model = AutoModelForCausalLM.from_config(config).to(dtype or torch.float32)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # A state would otherwise be forgotten within a token or two.
            weight.data.uniform_(-5, -2)
    for name, value in dict(generation).items():
        setattr(model.generation_config, name, value)
    model.save_pretrained(path)
    make_tokenizer(template).save_pretrained(path)
    return str(path)


def stock_model(path):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(path, **options).eval()


def naive_logprobs(model, pairs, temperature=1.0):
    """Stock transformers on right-padded rows with full logits, for (prompt, completion) pairs."""
    width = max(len(p) + len(c) for p, c in pairs)
    ids = torch.tensor([[*p, *c] + [EOS] * (width - len(p) - len(c)) for p, c in pairs])
    mask = torch.tensor([[i < len(p) + len(c) for i in range(width)] for p, c in pairs]).long()
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
    every = (logits[:, :-1] / temperature).log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return [every[i, len(p) - 1 : len(p) + len(c) - 1] for i, (p, c) in enumerate(pairs)]


def naive_advantages(rewards):
    mean = sum(rewards) / len(rewards)
    std = (sum((r - mean) ** 2 for r in rewards) / (len(rewards) - 1)) ** 0.5
    return [(r - mean) / (std + 1e-6) for r in rewards]


SOMETIMES = frozenset(range(0, VOCABULARY, 8))
"""One token in eight ends a completion, so that lengths differ."""
NEVER = frozenset()


def make_engine(policy, *, rows=64, pack_tokens=64, cache_bytes=10**9):
    kind = Engine if policy.fast else TransformersEngine
    return kind(policy, Limits(rows, cache_bytes, pack_tokens), lambda tokens: "")


def add_requests(engine, prompts, sampling, *, seed=1, ends=SOMETIMES, first=0):
    distribution = Distribution(
        sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p
    )
    for number, (prompt, i) in enumerate(product(prompts, range(sampling.samples)), first):
        params = SamplingParams(
            sampling.max_tokens, (seed, *map(abs, prompt), i), distribution, ends
        )
        engine.add_request(number, tuple(prompt), params)


def drain(engine, groups, samples):
    """Steps until so many groups have finished, and returns their completions."""
    actual = {}
    while len(actual) < groups * samples:
        actual |= engine.step()
    return [[actual[group * samples + i] for i in range(samples)] for group in range(groups)]


def run_engine(engine, prompts, sampling, **options):
    add_requests(engine, prompts, sampling, **options)
    return drain(engine, len(prompts), sampling.samples)


def generate(policy, prompts, sampling, *, rows=64, pack_tokens=64, **options):
    engine = make_engine(policy, rows=rows, pack_tokens=pack_tokens)
    return run_engine(engine, prompts, sampling, **options)


def token_ids(groups):
    return [[completion.token_ids for completion in group] for group in groups]


def make_group(prompt, completions, rewards, masked=(), problem="p"):
    rollouts = []
    for i, (completion, reward) in enumerate(zip(completions, rewards, strict=True)):
        if not isinstance(completion, Completion):
            completion = Completion(tuple(completion), (0.0,) * len(completion), 0.0, False)
        verdict = Verdict({"score": reward}, correct=reward == 1)
        rollouts.append(
            Rollout(
                Trajectory.of_reply("", completion, tuple(prompt)), verdict, reward, i in masked
            )
        )
    return Group(
        GroupRequest(Problem(problem, {}), Stream.TRAIN, 0),
        Prompt("", tuple(prompt)),
        tuple(rollouts),
    )


def make_learner(path, settings=(), *, pack_tokens=1024, mixed=False):
    config = load_config(None, dict(settings))
    dtype = torch.bfloat16 if mixed else torch.float32
    policy = load_policy(path, CPU, config.lora, dtype=dtype)
    return build_learner(config, policy, MicroBatchRunner(pack_tokens, dtype), config.steps)


def step_gradients(learner, groups):
    """Runs a step, and returns its update and the gradients that each optimiser step was given."""
    seen, apply = [], learner.optimizer.step

    def watch(lr):
        parameters = learner.policy.model.named_parameters()
        seen.append({name: p.grad.clone() for name, p in parameters if p.grad is not None})
        return apply(lr)

    learner.optimizer.step = watch
    update = learner.step(1, groups)
    learner.optimizer.step = apply
    return update, seen


def assert_same_gradients(actual, model):
    wanted = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert actual.keys() == wanted.keys()
    largest = max(float(gradient.abs().max()) for gradient in wanted.values())
    assert largest > 1e-3
    for name, gradient in wanted.items():
        torch.testing.assert_close(actual[name], gradient, rtol=1e-4, atol=2e-5 * largest, msg=name)


def assert_like_stock(policy, path, prompts, sampling, *, pack_tokens, atol, rows=64):
    """The log-probabilities of what it generates, and their gradients. Returns the completions."""
    stock, groups = stock_model(path), generate(policy, prompts, sampling, rows=rows)
    pairs = [
        (tuple(p), c.token_ids) for p, group in zip(prompts, groups, strict=True) for c in group
    ]
    wanted = torch.cat(naive_logprobs(stock, pairs))
    actual = torch.tensor([logprob for group in groups for c in group for logprob in c.logprobs])
    torch.testing.assert_close(actual, wanted.detach(), atol=atol, rtol=0)
    wanted.sum().backward()
    for pack in policy.packs([Example(*pair) for pair in pairs], pack_tokens):
        policy(pack, LogprobOptions()).logprobs.sum().backward()
    assert_same_gradients({n: p.grad.cpu() for n, p in policy.model.named_parameters()}, stock)
    return groups


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class PeakBytes(TorchDispatchMode):
    """The most bytes that tensors made inside it hold at one time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        dense = isinstance(result, torch.Tensor) and not result.is_sparse
        if dense and result.untyped_storage().nbytes() > 10**5:
            self.live = {ref: size for ref, size in self.live.items() if not ref.expired()}
            self.live[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.live.values()))
        return result


PROMPTS = [[1, 5, 6, 7], [1, 40, 41], [9, 9], [1, 5, 80, 81, 82]]


HARD = [[0, 1, 0.2, 0.6], [0.35] * 4, [1, 0, 0, 0], [0.7, 0.9, -1, 0.1]]


EASY = [[0.9, 0.1, 0.5, 0.4], [0.5] * 4, [-1, 2, 0, 1], [0, 1, 1, 0]]


HINTS = [(30, 31, 32), (30, 31, 32), None, (30, 50)]


def groups_for(policy):
    """The same rollouts as ramet's groups and as the dicts of helpers/naive.py."""
    groups, plain = [], []
    generated = generate(policy, PROMPTS, GroupSampling(4, 10, 0.8))
    for prompt, completions, hard, easy in zip(PROMPTS, generated, HARD, EASY, strict=True):
        group, rollouts = make_group(prompt, completions, hard), []
        plain.append([])
        for rollout, *named, hint in zip(group.rollouts, hard, easy, HINTS, strict=True):
            hinted = hint and (*prompt, *hint)
            verdict = Verdict(dict(zip(["hard", "easy"], named, strict=True)), False)
            rollouts.append(
                replace(rollout, verdict=verdict, teacher_prompt=hinted and Prompt("", hinted))
            )
            sampled = {"tokens": rollout.completion.token_ids, "reward": rollout.reward}
            plain[-1].append({"prompt": prompt, "named": named, "hinted": hinted, **sampled})
        groups.append(replace(group, rollouts=tuple(rollouts), weights={"easy": 0.5}))
    return groups, plain


def shaken(model):
    for weight in model.weights().values():
        weight.add_(0.03 * torch.randn_like(weight))
    return {name: weight.clone() for name, weight in model.weights().items()}


SYSTEM = [1, 9, 0, 33, 47, 21, 90]
OVERLAPPING_PROMPTS = [[*SYSTEM, 5, 6, 7], [*SYSTEM, *range(100, 170)], [200], [*SYSTEM, 5]]


def save_reward_model(path, template=TEMPLATE):
    config = AutoConfig.from_pretrained(save_tiny(path, template=template), num_labels=1)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(path)
    return str(path)
