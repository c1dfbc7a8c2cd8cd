"""Top-p against a full sort. As a script it checks the Triton kernel without a GPU."""

import sys

import torch

from ramet.inference.sampler import top_p_kernel


def by_sorting(probs, share):
    top, order = probs.double().sort(descending=True, stable=True)
    kept = top * (top.cumsum(-1) - top < share)
    return torch.zeros_like(kept).scatter(1, order, kept).float()


def check(device):
    """Flat and sharp rows, one with many ties, a certain one, and one that has diverged."""
    top_p = top_p_kernel(device)
    noise = torch.randn(5000, generator=torch.Generator().manual_seed(0))
    logits = torch.stack([0.01 * noise, noise, 8 * noise, noise.round(), 1e4 * noise])
    probs = torch.cat([logits.softmax(-1), torch.full((1, 5000), torch.nan)])
    for share in (0.01, 0.9):
        actual = top_p(probs.to(device), share).cpu()
        assert torch.equal(actual[:-1], by_sorting(probs[:-1], share))
        assert actual[-1].isnan().all()


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        check(torch.device("cpu"))
    else:
        import triton
        from triton.backends.compiler import GPUTarget

        from ramet.kernels.top_p_triton import TILE, keep_top_p

        constants = {"vocab_size": 151_936, "tile": TILE}
        kinds = {"probs": "*fp32", "result": "*fp32", "share": "fp32"}
        kinds |= dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(keep_top_p, kinds, constants)
        for capability in (75, 90):
            kernel = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 8})
            assert kernel.asm["cubin"]
