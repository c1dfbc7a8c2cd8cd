"""The settings of a run as a whole, and of its generation, optimiser, checkpoints and cluster."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_serializer, model_validator

from ramet.config.algorithm import (
    AlgorithmConfig,
    CriticConfig,
    CurriculumConfig,
    PromptingConfig,
    TeacherConfig,
)
from ramet.config.fields import (
    FREE,
    PATH,
    RL,
    Auto,
    Beta,
    Count,
    Length,
    Location,
    NonNegative,
    OneOrMore,
    Plain,
    Positive,
    Section,
    Share,
    Whole,
    path_as_text,
)
from ramet.config.judge import JudgeConfig
from ramet.config.limits import STEP_ROLLOUTS
from ramet.config.task import (
    MEAN,
    MERGED_KEYS,
    RESERVED_TASK_NAMES,
    EvalConfig,
    MixedTaskConfig,
    TaskConfig,
    check_set_name,
)
from ramet.types import ONLY_TASK, GroupSampling

SCRATCH = "scratch:"
"""Before the size of a model with random weights."""
Logger = Literal["wandb", "tensorboard", "mlflow", "trackio"]
Schedule = Literal[
    "constant",
    "linear",
    "cosine",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "cosine_with_restarts",
    "polynomial",
    "inverse_sqrt",
    "warmup_stable_decay",
]


class ClusterConfig(Section):
    """How a run is spread over processes and GPUs."""

    workers: Annotated[Count, FREE] = 1
    """Learner ranks, among which FSDP2 splits the models: one for each GPU. Under torchrun, 1 means
    as many as it started."""
    mode: Annotated[Literal["sync", "async"], RL] = "sync"
    """sync: the ranks generate, and then train. async: Ray actors generate while they train."""
    rollout_workers: Annotated[Count, FREE, RL] = 1
    """async: how many actors generate, each on a GPU of its own if the learner has one."""
    staleness: Annotated[Whole, RL] = 1
    """async, and rollout.partial: by how many steps generation runs ahead of training. No token is
    staler than that or, with rollout.partial, than one step more."""
    address: Annotated[str, FREE, RL] = ""
    """async: a Ray cluster to join, as HOST:PORT or auto. None given: a private one."""


class LogConfig(Section):
    """Where metrics and sample responses go, beside the run folder."""

    to: Annotated[list[Logger], OneOrMore] = []
    """Any of wandb, tensorboard, mlflow and trackio. Each needs the extra of that name."""
    project: str = "ramet"
    """The project in W&B and trackio, and MLflow's experiment unless MLFLOW_EXPERIMENT_NAME names
    one."""
    name: str = ""
    """The run's name in those three. None given: the last two parts of its folder's path."""
    entity: str = ""
    """The W&B user or team. None given: the account's default."""
    mode: Literal["auto", "online", "offline"] = "auto"
    """offline keeps W&B's data in the run folder, and needs no login. auto: what WANDB_MODE
    says, or else online."""


class RolloutConfig(Section):
    """Generation for training. A step is prompts x samples responses."""

    prompts: Annotated[Count, RL] = 8
    """Prompts a step. For sft, solutions a step."""
    samples: Annotated[Count, RL] = 8
    """Responses a prompt."""
    max_tokens: Length = 256
    """The longest response, in tokens. In an episode, the most that the model writes in all."""
    token_budget: Annotated[Whole, RL] = 0
    """If above 0, the run ends early after the step in which training has generated so many tokens
    in all. Use it to compare methods at an equal cost."""
    partial: Annotated[bool, RL] = False
    """Whether a step ends as soon as enough groups are complete. The others go on under the new
    weights, and are trained on at most cluster.staleness + 1 steps after they began."""
    max_turns: Count = 8
    """The most replies in an episode."""
    max_turn_tokens: Whole = 0
    """A reply that reaches this length ends its turn, and not the episode. 0 is no such limit."""
    max_observation_tokens: Count = 1024
    """The most tokens of an observation or a tool's result that the model is shown. It is told that
    the rest was left out, and train/cut_observations counts those."""
    max_prompt_tokens: Whole = 0
    """Problems with a longer prompt are left out, and counted. 0 keeps all, and refuses a run in
    which one does not fit the model."""
    temperature: Annotated[Positive, RL] = 1.0
    """The sampling temperature. The learner scores tokens at the same one."""
    top_p: Annotated[Share, RL] = 1.0
    """Sample from the fewest likeliest tokens that hold this much probability."""
    top_k: Annotated[Whole, RL] = 0
    """Sample from this many likeliest tokens; 0 is all."""
    min_p: Annotated[NonNegative, Field(le=1), RL] = 0.0
    """Sample only tokens that are at least this share as likely as the likeliest. It follows top_k
    and top_p, as in transformers, but vLLM applies it before them."""
    truncated: Annotated[Literal["auto", "grade", "zero", "mask"], RL] = "auto"
    """A response that is cut off at max_tokens. auto: it has no answer for a built-in grader, and
    your own reward grades it. grade: any grader does. In training alone, zero gives it no reward,
    and mask leaves it out of the update."""
    engine: Annotated[Literal["auto", "native", "transformers", "vllm"], FREE] = "auto"
    """What generates: ramet's own engine, `generate` of transformers, or vLLM, which needs the
    extra `vllm`. auto: native where the model allows it, else vLLM if that is installed and can
    serve the model, else transformers; on a resume, what the run began with."""
    importance: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = (
        "token_truncate"
    )
    """The weight p_learner / p_sampler in half precision, under vLLM or for stale responses: of
    each token or a whole response, and outside importance_bounds truncated or set to 0."""
    importance_bounds: Annotated[list[NonNegative], Field(min_length=2, max_length=2)] = [0.0, 2.0]
    """The least and the greatest importance weight."""
    tensor_parallel: Annotated[Count, FREE, RL] = 1
    """vllm, with cluster.mode async: among how many GPUs each rollout worker splits the model."""
    compile: Annotated[bool | Auto, FREE] = "auto"
    """Runs generation and the update under torch.compile, with CUDA graphs on a GPU. auto: where
    the run is long enough to win back the compiling; on a resume, what the run began with."""
    max_rows: Annotated[Count | Auto, FREE] = "auto"
    """The most responses generated at a time. auto: 64 to 1,024 by a GPU's memory, else 256."""
    cache_gb: Annotated[Positive | Auto, FREE] = "auto"
    """Memory for keys and values while generating. auto: most of what is free on CUDA, else 2."""
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], FREE] = "auto"
    """The type of keys and values while generating. auto: the run's precision. fp8 halves their
    memory and rounds them coarsely. It needs bf16 or fp16, and a GPU as new as an L4 or H100."""

    def sampling(self) -> GroupSampling:
        return GroupSampling(
            self.samples, self.max_tokens, self.temperature, self.top_p, self.top_k, self.min_p
        )


class OptimConfig(Section):
    """The AdamW update."""

    lr: Annotated[NonNegative | Auto, RL] = "auto"
    """The learning rate. auto: 1e-6, or 1e-5 for an adapter."""
    warmup: Annotated[Whole, RL] = 0
    """Steps over which the learning rate rises to its full value."""
    schedule: Annotated[Schedule, RL] = "constant"
    """After the warm-up the learning rate stays, or falls toward 0 at the run's end, in a line or
    along a cosine. The other values are transformers' schedules of those names."""
    schedule_args: Annotated[dict[str, Plain], RL] = {}
    """The schedule's options, as in transformers' lr_scheduler_kwargs, such as min_lr_rate."""
    schedule_by: Literal["step", "update"] = "step"
    """step: a step has one learning rate, and the first is above 0. update: as in transformers,
    the rate changes with each update, optim.warmup counts updates, and a warm-up starts at 0."""
    betas: Annotated[list[Beta], OneOrMore, Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """Decay rates of the gradient's first and second moments."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    max_grad_norm: NonNegative = 1.0
    """Gradients are scaled down to this norm; 0 turns clipping off."""
    states: Literal["fp32", "8bit"] = "fp32"
    """The type of AdamW's moments. 8bit takes 2 bytes a parameter in place of 8. It needs the extra
    `bitsandbytes`, and one learner rank."""
    minibatches: Annotated[Count, RL] = 1
    """Updates a step, each on its own share of the step's prompts."""
    epochs: Annotated[Count, RL] = 1
    """How often a step goes through its mini-batches."""
    activation_checkpointing: Annotated[bool | Auto, FREE] = "auto"
    """Computes each layer again in the backward pass: less memory, more time, the same gradient.
    auto: where the longest response would otherwise leave less than a tenth of the memory free."""
    pack_tokens: Annotated[Count | Auto, FREE] = "auto"
    """Tokens in one forward pass. It trades memory for speed and leaves the gradient as it is.
    auto: 512 to 16,384 by the memory that the weights leave on a GPU; else five times
    rollout.max_tokens, from 768 to 2,048, and up to four times that for a mixture of experts."""

    def updates_a_step(self) -> int:
        return self.minibatches * self.epochs


class LoraConfig(Section):
    """Trains a low-rank adapter on frozen weights, through peft."""

    rank: Whole | Auto = "auto"
    """The adapter's rank; 0 trains all the weights. auto: 0, unless `model` is itself an adapter,
    which is then trained further."""
    alpha: Count | Auto = "auto"
    """The adapter's output is scaled by alpha / rank. auto: twice the rank."""
    targets: Annotated[list[str], OneOrMore] = []
    """Names of the layers to adapt, such as q_proj. None named: every linear layer but the head."""
    dropout: Beta = 0.0
    """The share of the adapter's inputs that each update drops. Sampling drops none."""
    quantize: Literal["off", "nf4"] = "off"
    """nf4 stores the frozen linear layers in 4 bits, as QLoRA does. It needs the
    extra `bitsandbytes`."""
    quantize_experts: bool | Auto = "auto"
    """Whether that takes in a mixture's experts. auto: yes, unless the run began without."""


class VisionConfig(Section):
    """Pictures in prompts, for a model that reads them."""

    tower: Literal["auto", "frozen", "trained", "off"] = "auto"
    """The vision tower, with what joins it to the language model. Under LoRA, trained adapts it.
    off gives the model only text. auto: frozen if the data has pictures, or if your
    own environment, tool or agent could show one, and else off."""
    processor_args: dict[str, Plain] = {}
    """Settings of the model's image processor, such as do_image_splitting = false for SmolVLM or
    size for Qwen-VL. They decide how many tokens a picture takes."""
    cache_gb: Annotated[NonNegative, FREE] = 1.0
    """Main memory for the features of the latest pictures, which are then not encoded again."""

    def is_on(self) -> bool:
        return self.tower in ("frozen", "trained")


class WarmstartConfig(Section):
    """Supervised training on the task's reference solutions, before RL."""

    steps: Whole = 0
    """Supervised updates; 0 is no warm start."""
    batch: Count = 16
    """Solutions an update."""
    lr: NonNegative | Auto = "auto"
    """The peak learning rate, reached after a tenth of the steps. It then falls toward 0. auto:
    1e-5, or 1e-4 for an adapter."""
    reuse: Annotated[str, BeforeValidator(path_as_text), FREE, RL, PATH] = ""
    """A run of 0 steps with these same settings, whose warm start and evaluation are taken over in
    place of computing them again."""


class CheckpointConfig(Section):
    """Saved state, from which the same command resumes."""

    every: Annotated[Whole, FREE] = 10
    """Save every so many steps or warm-start updates. A run also saves after its warm start, after
    its last step and when it is stopped; 0 is only then."""
    minutes: Annotated[NonNegative, FREE] = 0.0
    """Also save after the first step that ends so long after the last save; 0 is never."""
    keep: Annotated[Whole, FREE] = 2
    """How many of the newest checkpoints to keep, beside one from before a fall in reward. 0 keeps
    one until the run has finished, after which it cannot be extended."""
    resume_stopped: Annotated[bool, FREE, RL] = False
    """Whether a run that a callback has stopped goes on when it is started again. Otherwise it
    counts as finished."""
    best: Annotated[bool, RL] = False
    """Whether to keep the best evaluated policy in best/."""
    best_by: Annotated[Location, RL] = "auto"
    """The evaluation metric whose highest value is best, such as max@4 or math500/pass@1. It is
    taken on half of the problems. auto: pass@1 or, in a run that has none, reward."""


class Config(Section):
    """The settings of a run: its model, its length and its sections.

    Its arguments are the settings. A section is given as a dict, and an unknown key is an error.

    Examples:
        >>> ramet.Config(steps=20, rollout={"samples": 4}).rollout.samples
        4
    """

    model: Annotated[Location, PATH] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A causal language model, or a LoRA adapter of one: a Hugging Face Hub name or a folder.
    scratch:LAYERSxWIDTH, such as scratch:4x256, is a small model with random weights."""
    tokenizer: Annotated[Location, FREE, PATH] = "auto"
    """A tokenizer with its chat template, as a Hub name or a folder. auto: the model's own."""
    out: Annotated[Location, FREE, RL] = "auto"
    """The run folder. auto: runs/TASK-MODEL-ALGORITHM-SEED, with any prompt mode and
    curriculum before the seed."""
    seed: Whole = 1
    """Seeds the order of the problems and every sample."""
    steps: Annotated[Whole, FREE] = 100
    """Training steps, after any warm start."""
    epochs: Annotated[NonNegative, FREE, RL] = 0.0
    """If above 0, train for this many passes over the problems, in place of `steps`."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$"), FREE] = "auto"
    """cpu, cuda, cuda:N or mps. auto: CUDA if it works, else the CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """bf16 and fp16 compute in half precision on fp32 weights. auto: bf16 on a GPU that has it and
    on a CPU where it is timed to be faster, else fp32; on a resume, what the run began with."""
    kernels: Annotated[Literal["auto", "blas", "onednn"], FREE] = "auto"
    """The library for a CPU's matmuls: torch's BLAS, or oneDNN. auto: the faster one for the
    processor; on a resume, what the run began with."""
    trust_remote_code: bool = False
    """Whether to run Python code that comes with a model or its tokenizer."""

    task: TaskConfig = TaskConfig()
    tasks: dict[str, MixedTaskConfig] = {}
    """Several tasks in one run, each as [tasks.NAME] with any keys of [task] and a weight."""
    judge: JudgeConfig = JudgeConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: Annotated[AlgorithmConfig, RL] = AlgorithmConfig()
    optim: OptimConfig = OptimConfig()
    critic: Annotated[CriticConfig, RL] = CriticConfig()
    teacher: Annotated[TeacherConfig, RL] = TeacherConfig()
    lora: LoraConfig = LoraConfig()
    vision: VisionConfig = VisionConfig()
    prompting: Annotated[PromptingConfig, RL] = PromptingConfig()
    curriculum: Annotated[CurriculumConfig, RL] = CurriculumConfig()
    warmstart: WarmstartConfig = WarmstartConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    cluster: ClusterConfig = ClusterConfig()
    log: Annotated[LogConfig, FREE, RL] = LogConfig()

    def eval_sampling(self) -> GroupSampling:
        section = self.eval
        max_tokens = self.rollout.max_tokens if section.max_tokens == "auto" else section.max_tokens
        return GroupSampling(section.samples, max_tokens, section.temperature, section.top_p)

    def task_configs(self) -> dict[str, TaskConfig]:
        """Each task's whole settings, by its name. In a mix, [task] itself serves eval.sets."""
        shared, configs = self.task.model_dump(), dict[str, TaskConfig]()
        for name, given in self._given_keys(self.tasks).items():
            merged = {key: shared[key] | given.get(key, {}) for key in MERGED_KEYS}
            configs[name] = MixedTaskConfig.model_validate(shared | given | merged)
        return configs | ({ONLY_TASK: self.task} if self.eval.sets or not configs else {})

    def task_weights(self) -> dict[str, float]:
        """It is empty unless the run is a mix."""
        return {name: table.weight for name, table in self.tasks.items()}

    def for_task(self, name: str) -> Self:
        """The settings of a run of that task alone."""
        return self.model_copy(update={"task": self.task_configs()[name], "tasks": {}})

    @field_serializer("tasks")
    def _given_keys(self, tasks: dict[str, MixedTaskConfig]) -> dict[str, dict[str, Any]]:
        """The keys that a table leaves out go on following [task]."""
        return {
            name: {"weight": table.weight} | table.model_dump(exclude_unset=True)
            for name, table in tasks.items()
        }

    @model_validator(mode="after")
    def _tasks_are_named(self) -> Self:
        if self.tasks and MEAN in self.eval.sets:
            raise ValueError(f"eval/{MEAN} is the mean over the tasks. Rename eval.sets.{MEAN}.")
        for name in self.tasks:
            check_set_name(name, "a task")
            if name in RESERVED_TASK_NAMES or name in self.eval.sets:
                raise ValueError(f"Other metrics have the name {name!r}. Rename tasks.{name}.")
        return self

    @model_validator(mode="after")
    def _step_is_possible(self) -> Self:
        if self.rollout.prompts * self.rollout.samples > STEP_ROLLOUTS:
            raise ValueError(
                f"A step has at most {STEP_ROLLOUTS:,} responses. Lower rollout.prompts or "
                "rollout.samples."
            )
        if self.optim.minibatches > self.rollout.prompts:
            raise ValueError(
                f"optim.minibatches is {self.optim.minibatches}, but a step has only "
                f"{self.rollout.prompts} prompts to share out. Lower it or raise rollout.prompts."
            )
        return self
