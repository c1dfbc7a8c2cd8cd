"""The settings of the method: how rewards become a loss, and which prompts are trained on."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from ramet.config.fields import (
    CODE,
    PATH,
    Auto,
    Count,
    Location,
    NonNegative,
    OneOrMore,
    Positive,
    Proportion,
    Section,
    Share,
    Whole,
    is_plain_word,
)
from ramet.config.methods import ADVANTAGES, LOSSES, PRESETS
from ramet.errors import suggestion

if TYPE_CHECKING:
    Name = str
else:
    Name = Literal[*PRESETS]
Average = Literal["tokens", "sequences", "constant"]
Credit = Literal["episode", "turn"]
Estimator = Literal["k1", "abs", "k2", "k3"]
Gate = Literal["off", "fixed", "percentile"]
DEFAULT_K = 4
SELF_TEACHERS = ("ema", "live")


class AlgorithmConfig(Section):
    """How rewards become a loss. A name is a preset: it decides the settings left at auto."""

    name: Name = Field(
        default="grpo",
        description=f"{', '.join(PRESETS)}. Two need no reward: sft, which trains on given "
        "solutions, and distill, which learns from teacher.model.",
    )
    advantage: Annotated[str, CODE] = Field(
        default="auto",
        description=f"{', '.join(ADVANTAGES)}, or a function of your own as file.py:name. auto: "
        "gae, which has a critic, for ppo; else the algorithm's own, or grpo.",
    )
    credit: Credit | Auto = "auto"
    """episode: all of an episode's rewards count for each of its turns. turn: only those from that
    turn on do. auto: turn with a critic, else episode."""
    loss: Annotated[str, CODE] = Field(
        default="auto",
        description=f"{', '.join(LOSSES)}, or a function of your own as file.py:name. sequence is "
        "gspo's one ratio a response, with the usual clips. auto: the algorithm's own, or clipped.",
    )
    average: Average | Auto = "auto"
    """What the loss is a mean over: tokens, sequences (of each one's token mean), or constant
    (responses x rollout.max_tokens). auto: sequences for the gspo and sequence losses, constant
    for dr_grpo, else tokens."""
    clip_low: Share | Auto = "auto"
    """The probability ratio is clipped at 1 - clip_low. For the dppo loss, it is how far a
    token's probability may fall. auto: 3e-4 for the gspo loss, else 0.2."""
    clip_high: Positive | Auto = "auto"
    """The probability ratio is clipped at 1 + clip_high. For the dppo loss, it is how far a
    token's probability may rise. auto: 4e-4 for the gspo loss, 4 for the cispo loss, 0.28 for dapo,
    else 0.2."""
    epsilon: Positive = 1e-6
    """Added to a deviation (grpo) or a variance (gdpo, gae) before dividing by it."""
    policy_weight: NonNegative | Auto = "auto"
    """The weight of the policy-gradient loss. auto: 0.5 where sdpo's model is its own teacher and
    has several samples a prompt; 0 for any other sdpo, and for sft and distill; else 1."""
    distill_weight: NonNegative | Auto = "auto"
    """The weight of the loss against a teacher. auto: 1 - policy_weight for sdpo, 1 for
    distill, else 0."""
    kl: NonNegative | Auto = "auto"
    """The weight of the KL divergence from the policy at step 0; TinyZero has 0.001. auto: 0,
    with which no reference model is kept."""
    kl_in: Literal["auto", "loss", "reward"] = "auto"
    """Whether the KL is added to the loss or taken from the reward. auto: reward with a critic."""
    kl_estimator: Estimator | Auto = "auto"
    """With d = logp - logp_ref: k1 is d, abs is |d|, k2 is d^2 / 2, and k3 is exp(-d) + d - 1.
    auto: k1 in the reward, k3 in the loss."""
    entropy: NonNegative = 0.0
    """The weight of a bonus for the policy's entropy. With entropy_target, its first value."""
    entropy_target: NonNegative = 0.0
    """If above 0, the bonus adapts so as to keep train/entropy from falling below this."""
    entropy_rate: Positive | Auto = "auto"
    """How far the adaptive bonus's weight moves in a step; its authors have 0.005. auto: the
    weight follows how far the entropy is from its target, on either side."""
    router_loss: NonNegative | Auto = "auto"
    """The weight of the loss that balances the load among a mixture's experts. auto: the
    router_aux_loss_coef of the model's config, up to 0.02, or 0 if it has none."""
    k: Count = DEFAULT_K
    """passk: the k of pass@k in the first steps. It must be below rollout.samples, and the
    default is lowered to suit, with a warning."""
    final_k: Count = 1
    """passk: the k of the last steps, to which k falls in stages of equal length. Make it equal to
    algorithm.k to keep k fixed."""
    gate: Gate | Auto = "auto"
    """gdpo: the other rewards count only where the hard one reaches gate_threshold (fixed) or its
    group's gate_quantile (percentile). auto: fixed, or off with one reward."""
    hard_reward: Location = "auto"
    """gdpo: the name of the reward that gates the others. auto: whether the response is correct."""
    gate_threshold: float = 0.5
    """For the fixed gate."""
    gate_quantile: Proportion = 0.5
    """For the percentile gate."""
    resample: Whole | Auto = "auto"
    """How many times a step replaces its groups without any advantage with new prompts. auto: 3 for
    dapo, else 0."""
    overlong: Proportion | Auto = "auto"
    """Over this last share of rollout.max_tokens, a penalty on the reward grows from 0 to 1. auto:
    0.2 for dapo, else 0."""

    @model_validator(mode="after")
    def _parts_exist(self) -> Self:
        for setting, known in (("advantage", ADVANTAGES), ("loss", LOSSES)):
            value = getattr(self, setting)
            if value not in ("auto", *known) and ".py" not in value and ":" not in value:
                raise ValueError(
                    f"There is no {setting} {value!r}.{suggestion(value, known)} "
                    f"algorithm.{setting} is {', '.join(known)}, or a function as file.py:name."
                )
        return self


class CriticConfig(Section):
    """PPO's value model: a copy of the policy's backbone with a scalar head."""

    lr: NonNegative | Auto = "auto"
    """The learning rate, on the policy's schedule. auto: ten times the policy's."""
    gamma: Proportion = 1.0
    """The discount a token."""
    gae_lambda: Proportion = 1.0
    """GAE's lambda: 1 trusts the reward alone, 0 the next token's value."""
    clip: Positive = 0.5
    """How far a value may move within a step before its loss is clipped."""
    whiten: bool = True
    """Whether advantages are given mean 0 and variance 1 over the step's tokens."""


class TeacherConfig(Section):
    """The teacher of sdpo, which reads a prompt with a hint, or of distill, which has none."""

    model: Annotated[Location, PATH] = "ema"
    """ema (a running average of the policy), live (the policy itself), or a frozen model with the
    same vocabulary: a Hub name or a folder."""
    rate: Share = 0.05
    """How far the ema teacher moves toward the policy each step."""
    temperature: Positive | Auto = "auto"
    """The temperature of the teacher's softmax. auto: rollout.temperature, as the student's. At a
    higher one a self-teacher flattens the policy without end, and at a lower one sharpens it."""
    demonstration: Literal["sibling", "own", "none"] = "sibling"
    """sibling: another correct response of the group, or else the feedback; a response with neither
    is left out. own: a correct response sees itself and the feedback, and the others get the plain
    prompt. none: only the feedback, if there is any."""
    feedback: Location = "grader"
    """grader (its remark on that response), none, or the name of a column of the data."""
    max_dissent: Proportion | Auto = "auto"
    """The teacher is left out of a response, or of a whole step, if it at least halves the
    probability of more than this share of the tokens, as one that is confused by its hint does.
    auto: 0.5 for ema and live, else 1, which is never."""
    loss: Literal["top_k", "sampled"] = "top_k"
    """top_k: a divergence over the student's likeliest tokens. sampled: the policy-gradient loss,
    with log q - log p of the sampled token as its advantage."""
    top_k: Count = 100
    """How many tokens the divergence tells apart; the rest are one bucket."""
    alpha: Proportion = 0.5
    """0 is KL(teacher || student), 1 is KL(student || teacher), and 0.5 is Jensen-Shannon."""
    demonstration_template: Annotated[str, Field(pattern=r"\{demonstration\}")] = (
        "\n\nHere is a correct solution:\n{demonstration}"
    )
    """Follows the question. It must hold {demonstration}."""
    feedback_template: Annotated[str, Field(pattern=r"\{feedback\}")] = (
        "\n\nFeedback on an earlier attempt:\n{feedback}"
    )
    """Follows that. It must hold {feedback}."""
    request_template: str = "\n\nNow solve the question yourself."
    """Closes a prompt that has a hint."""
    lone_turn: bool = False
    """Whether a prompt with a hint drops the system prompt and earlier turns."""


Signal = Literal["success", "advantage"]
Objective = Literal["advantage", "progress"]
Shares = Literal["auto", "equal"]
Drawing = Literal["refill", "epoch", "replace"]
FirstSignal = Literal["zero", "mean"]
Uncategorised = Literal["share", "arm"]
Undrawn = Literal["keep", "decay"]


class PromptingConfig(Section):
    """Which prompt family, or suggested strategy, each group is asked in."""

    mode: Literal["off", "mixed", "adaptive"] = "off"
    """off: the default family. mixed: each in turn. adaptive: drawn by a bandit."""
    families: dict[str, str] = {}
    """Families of your own, as NAME = the line that goes before the question, or the whole
    prompt if it has a {column}. One with the name of a built-in family rewords it."""
    use: Annotated[list[str], OneOrMore] = []
    """The families to train with. None named: all."""
    signal: Signal = "success"
    """What a family's rate is of: correct responses, or their mean absolute advantage."""
    temperature: Positive = 0.25
    """Families are drawn from softmax(rate / temperature)."""
    decay: Proportion = 0.95
    """What the counts are multiplied by each step. At 1 nothing is forgotten."""
    prior_successes: NonNegative = 0.25
    """The rate is (successes + prior_successes) / (rollouts + prior_rollouts)."""
    prior_rollouts: Positive = 1.0
    """See prior_successes."""

    @model_validator(mode="after")
    def _families_are_named(self) -> Self:
        for name in self.families:
            if not is_plain_word(name) or name == "all":
                raise ValueError(f"{name!r} cannot name a prompt family. Give another plain word.")
        return self


class CurriculumConfig(Section):
    """Which problems the prompts are drawn from."""

    objective: Literal["off", "difficulty"] | Objective = "off"
    """off: every problem once an epoch. difficulty: the problems that are solved about half of the
    time. advantage and progress favour categories, by their mean absolute advantage or by the
    progress of their mean reward."""
    category: Location = "auto"
    """The column, or dotted path, that gives a problem's category, for the reported scores too.
    auto: the task's own, or in verl's rows the class C1 to C9."""
    shares: Shares = "auto"
    """The categories' weights before any signal. auto: their shares of the problems."""
    temperature: Positive | Auto = "auto"
    """Weights follow share * exp(Q / temperature). auto: a fifth of the best category's signal, so
    that the scale of the signal does not matter."""
    rate: Share = 0.1
    """How far a category's Q moves toward each new signal."""
    floor: Proportion | Auto = "auto"
    """The least weight of a category. auto: a tenth of its weight before any signal."""
    draw: Drawing = "refill"
    """Within a category. refill: a shuffled queue that refills. epoch: every problem once an epoch,
    so that the weights only reorder them. replace: independent draws."""
    first_signal: FirstSignal = "zero"
    """progress: a category's first signal is zero, or its whole mean reward."""
    undrawn: Undrawn = "keep"
    """A category that was not drawn keeps its Q, or has it decay toward 0."""
    uncategorised: Uncategorised = "share"
    """Problems without a category are drawn at their share of the data, or are one more arm."""
    target: Proportion = 0.5
    """difficulty: the pass rate that is sought."""
    candidates: Count = 8
    """difficulty: among how many problems each prompt is chosen."""
    decay: Proportion = 0.5
    """difficulty: what a problem's counts are multiplied by when it is tried again."""
    pass_rate: Location = "auto"
    """difficulty: the column of pass rates to start from, or none. auto: those that `ramet sample`
    has written, if the rows have any."""
    sampler: Annotated[str, CODE] = ""
    """A ramet.Sampler of your own, as file.py:MySampler, which then draws the problems."""

    def is_by_category(self) -> bool:
        return self.objective not in ("off", "difficulty")

    @model_validator(mode="after")
    def _one_sampler(self) -> Self:
        if self.sampler and self.objective != "off":
            raise ValueError(
                "curriculum.sampler replaces the curriculum. Set curriculum.objective to off."
            )
        return self
