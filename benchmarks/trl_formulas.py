"""Compares ramet's advantages and losses with those that TRL's trainers compute, on a tiny model.

Run it with the Python of an environment that has TRL: .venv-trl/bin/python, after `make benchmark`.
Each line gives the largest difference, as a share of the largest value.
"""

import runpy
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.experimental.sdpo import loss_utils
from trl.rewards import get_soft_overlong_punishment

SOURCE = Path(__file__).resolve().parents[1] / "src" / "ramet" / "algorithms"
# By path, since these two files need only torch and the rest of ramet need not be installed.
ramet = runpy.run_path(str(SOURCE / "advantages.py")) | runpy.run_path(str(SOURCE / "losses.py"))
TOKENIZER = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
GROUPS, SAMPLES, TOKENS = 3, 4, 10
torch.manual_seed(0)
REWARDS = torch.rand(GROUPS, SAMPLES, 2)
MASK = torch.arange(TOKENS) < torch.randint(1, TOKENS + 1, (GROUPS * SAMPLES, 1))


def report(name: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    gap = (ours.flatten() - theirs.flatten()).abs().max() / theirs.abs().max()
    print(f"{name:<58} {gap.item():.1e}")


def sampled(folder: str, rewards: torch.Tensor, kind=GRPOTrainer, **settings):
    """A trainer, and the batch that it generates and gives these rewards."""
    functions = [lambda r=r, **_: r.flatten().tolist() for r in rewards.unbind(-1)]
    config = (GRPOConfig if kind is GRPOTrainer else RLOOConfig)(
        folder,
        num_generations=SAMPLES,
        per_device_train_batch_size=GROUPS * SAMPLES,
        max_completion_length=TOKENS,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        **{"beta": 0.0} | settings,
    )
    rows = [{"prompt": f"{i} + 1 ="} for i in range(GROUPS) for _ in range(SAMPLES)]
    trainer = kind(folder, functions, config, Dataset.from_list(rows), processing_class=TOKENIZER)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer, trainer._generate_and_score_completions(rows)


def compare_advantages(folder: str) -> None:
    def theirs(rewards=REWARDS, **settings) -> torch.Tensor:
        return sampled(folder, rewards, **settings)[1]["advantages"]

    total, decoupled = REWARDS.sum(-1), {"multi_objective_aggregation": "normalize_then_sum"}
    report("GRPO advantages", ramet["grpo_advantages"](total), theirs())
    report("  with TRL's epsilon", ramet["grpo_advantages"](total, epsilon=1e-4), theirs())
    report("Dr. GRPO advantages", ramet["dr_grpo_advantages"](total), theirs(scale_rewards="none"))
    report("RLOO advantages", ramet["rloo_advantages"](total), theirs(kind=RLOOTrainer))
    gdpo, count = ramet["gdpo_advantages"](REWARDS), GROUPS * SAMPLES
    report("GDPO advantages, no gate", gdpo, theirs(**decoupled))
    report("  times sqrt((n - 1) / n)", gdpo * (1 - 1 / count) ** 0.5, theirs(**decoupled))
    lengths = range(1, 101)
    penalties = get_soft_overlong_punishment(100, 20)([[0] * length for length in lengths])
    ours = ramet["overlong_penalty"](torch.tensor(lengths), 100, 0.2)
    report("Over-length penalty", -ours, torch.tensor(penalties))


def compare_loss(folder: str, name: str, losses, denominator, **settings) -> None:
    trainer, batch = sampled(folder, REWARDS, **settings)
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
    every = trainer.model(ids).logits[:, -TOKENS - 1 : -1].log_softmax(-1)
    logprobs = every.gather(2, batch["completion_ids"][..., None])[..., 0]
    old, reference = logprobs.detach() + torch.randn(2, *MASK.shape)
    batch |= {"old_per_token_logps": old, "ref_per_token_logps": reference}
    batch |= {"completion_mask": MASK.long(), "num_items_in_batch": MASK.sum()}
    each = losses(logprobs, old, batch["advantages"], MASK)
    each = each + trainer.beta * ramet["kl_estimate"](logprobs, reference, MASK)
    each = each + settings.get("entropy_coef", 0) * (every.exp() * every).sum(-1) * MASK
    both = (each / denominator).sum(), trainer._compute_loss(trainer.model, batch)
    gradients = (torch.autograd.grad(loss, list(trainer.model.parameters())) for loss in both)
    report(f"{name}: loss", *both)
    report(f"{name}: gradient", *(torch.cat([g.flatten() for g in each]) for each in gradients))


def compare_losses(folder: str) -> None:
    def with_clip(name: str, **clip):
        return lambda *tensors: ramet[name](*tensors, **clip)

    tokens, clipped = MASK.sum(), ramet["clipped_loss"]
    compare_loss(folder, "GRPO", clipped, tokens)
    compare_loss(
        folder, "DAPO", with_clip("clipped_loss", clip_high=0.28), tokens, epsilon_high=0.28
    )
    compare_loss(folder, "Dr. GRPO", clipped, MASK.numel(), loss_type="dr_grpo")
    compare_loss(folder, "CISPO", ramet["cispo_loss"], tokens, loss_type="cispo", epsilon_high=5.0)
    gspo = {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}
    sequences = len(MASK) * MASK.sum(1, keepdim=True)
    compare_loss(folder, "GSPO", ramet["gspo_loss"], sequences, loss_type="grpo", **gspo)
    compare_loss(folder, "Entropy bonus", clipped, tokens, entropy_coef=0.1)
    compare_loss(folder, "KL", clipped, tokens, beta=0.1)
    compare_loss(
        folder,
        "KL, TRL's bias correction off",
        clipped,
        tokens,
        beta=0.1,
        use_bias_correction_kl=False,
    )


def compare_distillation() -> None:
    student, teacher = (3 * torch.randn(4, 5, 300, requires_grad=True) for _ in range(2))
    top = student.log_softmax(-1).topk(100)

    def compare(name: str, *losses: torch.Tensor) -> None:
        slopes = [torch.autograd.grad(loss.sum(), student, retain_graph=True)[0] for loss in losses]
        report(f"{name}: gradient", *slopes)

    for alpha in (0.0, 0.5, 1.0):
        taught = teacher.log_softmax(-1).gather(2, top.indices)
        options = {"distillation_topk": 100, "distillation_add_tail": True}
        compare(
            f"SDPO top-k, alpha {alpha}",
            ramet["top_k_divergence"](top.values, taught, alpha=alpha),
            loss_utils.compute_topk_self_distillation_loss(
                student, teacher, distillation_alpha=alpha, **options
            ),
        )
    p, q = (logits.log_softmax(-1)[..., 0] for logits in (student, teacher))
    first = torch.zeros(4, 5, dtype=torch.long)
    theirs = loss_utils.compute_sampled_token_self_distillation_loss(
        student, teacher, first, distillation_alpha=1.0
    )
    compare("SDPO sampled token", ramet["clipped_loss"](p, p, q - p), theirs)


def main() -> None:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(TOKENIZER), num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    with tempfile.TemporaryDirectory() as folder:
        LlamaForCausalLM(config).save_pretrained(folder)
        compare_advantages(folder)
        compare_losses(folder)
    compare_distillation()


if __name__ == "__main__":
    main()
