"""Whether a run fits a GPU that is not here, from the settings and the model's config alone."""

from dataclasses import replace

from ramet.check.findings import Findings
from ramet.config import Config
from ramet.config.load import load_config
from ramet.errors import UsageError
from ramet.launch.gpus import GIGABYTES, WITHOUT_BF16, Card, parse_cards
from ramet.launch.plan import MemoryPlan, count_teacher_parameters
from ramet.launch.process import ranks_for, rollout_gpus
from ramet.launch.tower import most_pictured, read_model
from ramet.metrics.console import quietly
from ramet.models.device import GIGABYTE
from ramet.models.loading import read_architecture, read_size
from ramet.pictures import problem_pictures
from ramet.trainer.validate import check_training_settings, open_data, with_absolute_paths
from ramet.types import Problem

PROMPT_TOKENS = 256
"""The length that is assumed for a prompt's text, unless rollout.max_prompt_tokens bounds it."""
MOST_GPUS = 8


def _hardware_that_fits(plan: MemoryPlan) -> list[str]:
    """The flags for the fewest of the plan's GPUs that fit, and for the smallest larger kind."""
    config, others = plan.config, rollout_gpus(plan.config)
    counts = [
        f"--gpu {plan.card.name}:{ranks + others}"
        for ranks in range(plan.ranks + 1, MOST_GPUS - others + 1)
        if config.optim.states == "fp32" and replace(plan, ranks=ranks).fits()
    ]
    larger = [
        f"--gpu {card.name}:{plan.ranks + others}".removesuffix(":1")
        for card in map(Card, GIGABYTES, GIGABYTES.values())
        if card.gigabytes > plan.card.gigabytes
        and replace(plan, card=card, precision=_precision(config, card)).fits()
    ]
    return counts[:1] + larger[:1]


def plan_run(config: Config, gpu: str) -> Findings:
    """`gpu` is as for --gpu. It reads no weights, and the data only to count its pictures."""
    card, count = parse_cards(gpu)
    config = with_absolute_paths(config)
    if count is not None:
        config = load_config(config, {"cluster.workers": ranks_for(config, count)})
    check_training_settings(config)
    findings = Findings()
    config, picture_tokens, pixels = _count_pictures(config, findings)
    options = {"trusted": config.trust_remote_code, "whole": config.vision.is_on()}
    size = read_size(config.model, targets=config.lora.targets, **options)
    precision, ranks = _precision(config, card), config.cluster.workers
    prompt_tokens = config.rollout.max_prompt_tokens or PROMPT_TOKENS + picture_tokens
    teacher_parameters = count_teacher_parameters(config)
    plan = MemoryPlan(
        config,
        card,
        size,
        precision,
        ranks,
        teacher_parameters,
        prompt_tokens,
        prompt_pixels=pixels,
    )
    how = ", with activation checkpointing" if plan.checkpointing else ""
    active = f", {size.active_parameters / 1e9:.2f} of them active" if size.active_share < 1 else ""
    findings.figures = {
        "Model": f"{config.model}, {size.parameters / 1e9:.2f} billion parameters{active}",
        "GPUs": f"{plan.ranks + rollout_gpus(config)} x {card.name}, computing in {plan.precision}",
        "Memory": f"about {plan.peak_bytes / GIGABYTE:.1f} GB of {card.gigabytes} GB on each GPU",
        "Weights": f"{plan.weight_bytes / GIGABYTE:.1f} GB, with gradients and moments",
        "Update": f"{plan.update_bytes / GIGABYTE:.1f} GB for a prompt of "
        f"{plan.prompt_tokens:,} tokens and a response of {config.rollout.max_tokens:,}{how}",
        "Generation": f"{plan.generation_bytes / GIGABYTE:.1f} GB, which leaves a cache for about "
        f"{plan.num_cached_responses():,} such responses at a time",
    }
    if config.vision.is_on():
        shown = f"up to {picture_tokens:,} tokens a prompt" if pixels else "none in the data"
        tower = (
            f"a {config.vision.tower} tower of {size.tower_parameters / 1e9:.2f} billion parameters"
        )
        findings.figures["Pictures"] = f"{shown}, through {tower}"
    if problem := plan.problem(_hardware_that_fits(plan)):
        findings.add(problem, fatal=True)
    return findings


def _count_pictures(config: Config, findings: Findings) -> tuple[Config, int, int]:
    """With vision.tower settled, and the most tokens and pixels that one prompt's pictures have."""
    if not read_architecture(config.model, trusted=config.trust_remote_code).has_other_media:
        return config, 0, 0
    problems: list[Problem] = []
    try:
        with quietly(), open_data(config) as (_, data):
            problems = data.train
    except UsageError as error:
        findings.add(f"No pictures are counted, since the data cannot be read here. {error}")
    config, info = read_model(config, problems)
    if (processor := info.processor) is None:
        return config, 0, 0
    largest, pixels = most_pictured(problems, processor)
    tokens = (sum(map(processor.num_tokens, problem_pictures(problem))) for problem in largest)
    return config, max(tokens, default=0), pixels


def _precision(config: Config, card: Card) -> str:
    if config.precision != "auto":
        return config.precision
    return "fp32" if card.name in WITHOUT_BF16 else "bf16"
