"""Paged attention against a naive one. As a script it checks the Triton kernel without a GPU."""

import random
import sys

import torch

from ramet.kernels.attention import Layer
from ramet.kernels.paged import BLOCK_SIZE, BlockTables, paged_attention

CASES = {
    "grouped": {"heads": 12, "num_kv_heads": 2, "head_dim": 128},
    "ungrouped": {"heads": 2, "num_kv_heads": 2, "head_dim": 24},
    "window": {"heads": 4, "num_kv_heads": 2, "head_dim": 8, "window": 21},
    "all": {
        "heads": 20,
        "num_kv_heads": 1,
        "head_dim": 64,
        "window": 70,
        "softcap": 1.5,
        "sinks": True,
    },
}
PROMPTS = {75: [1, 16, 17, 40], 0: [3], 32: [2, 70, 5, 1, 1, 9, 9, 9, 30, 2, 4, 6], 1: [1]}
"""For each prompt's length, the lengths of its rows."""


def naive(layer, query, keys, values):
    """One query [heads, head_dim] over keys and values [tokens, KV heads, head_dim], in fp64."""
    results, group = [], len(query) // keys.shape[1]
    for head, vector in enumerate(query.double()):
        logits = keys[:, head // group].double() @ vector * layer.scale
        if layer.softcap:
            logits = layer.softcap * torch.tanh(logits / layer.softcap)
        total = logits.exp().sum() + (
            0 if layer.sinks is None else layer.sinks[head].double().exp()
        )
        results.append(logits.exp() / total @ values[:, head // group].double())
    return torch.stack(results)


def problem(
    dtype, heads, num_kv_heads, head_dim, window=None, softcap=None, sinks=False, fp8=False
):
    """A layer, queries, a cache that is NaN wherever it is unwritten, tables, and the result."""
    torch.manual_seed(0)
    layer = Layer(head_dim**-0.5, window, softcap, torch.randn(heads).to(dtype) if sinks else None)
    cache = torch.full((64, 2, num_kv_heads, BLOCK_SIZE, head_dim), torch.nan, dtype=dtype)
    cache[0] = 0
    free = random.Random(0).sample(range(1, 64), 63)

    def written(length):
        states = torch.randn(length, 2, num_kv_heads, head_dim).to(dtype)
        if fp8:
            states = states.to(torch.float8_e4m3fn).to(dtype)
        blocks = [free.pop() for _ in range(0, length, BLOCK_SIZE)]
        for i, state in enumerate(states):
            cache[blocks[i // BLOCK_SIZE], :, :, i % BLOCK_SIZE] = state
        return states, blocks + [0] * (8 - len(blocks))

    rows, queries, wanted = [], [], []
    for length, suffix_lengths in PROMPTS.items():
        shared, shared_blocks = written(length)
        for index, suffix_length in enumerate(suffix_lengths):
            suffix, blocks = written(suffix_length)
            sharing = 0 if index else len(suffix_lengths)
            rows.append(
                (shared_blocks if sharing else [0] * 8, length, sharing, blocks, suffix_length)
            )
            queries.append(torch.randn(heads, head_dim).to(dtype))
            seen = torch.cat([shared, suffix])[-(window or 999) :]
            wanted.append(naive(layer, queries[-1], seen[:, 0], seen[:, 1]))
    tables = BlockTables(*(torch.tensor(x, dtype=torch.int32) for x in zip(*rows, strict=True)))
    cache = cache.to(torch.float8_e4m3fn) if fp8 else cache
    return layer, torch.stack(queries), cache, tables, torch.stack(wanted)


def check(kernel, case, dtype, device, *, fp8=False):
    layer, query, cache, tables, wanted = problem(dtype, **CASES[case], fp8=fp8)
    if layer.sinks is not None:
        layer = Layer(layer.scale, layer.window, layer.softcap, layer.sinks.to(device))
    tables = BlockTables(*(x.to(device) for x in tables))
    actual = paged_attention(layer, query.to(device), cache.to(device), tables, kernel)
    tolerance = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]
    torch.testing.assert_close(actual.double().cpu(), wanted, atol=tolerance, rtol=0)


def compile_for(capability, dtype, shape):
    """Each launch, with the arguments that a real call gives them."""
    import triton
    from triton.backends.compiler import GPUTarget

    from ramet.kernels.paged_triton import attend, launches

    types = {
        torch.float32: "fp32",
        torch.float16: "fp16",
        torch.bfloat16: "bf16",
        torch.float8_e4m3fn: "fp8e4nv",
        torch.int32: "i32",
    }
    layer, query, cache, tables, _ = problem(dtype, **shape)
    for arguments in launches(layer, query, cache, tables, query):
        options = {name: arguments.pop(name) for name in ("num_warps", "num_stages")}
        constants = {p.name: arguments[p.name] for p in attend.params if p.is_constexpr}
        pointers = {n: f"*{types[x.dtype]}" for n, x in arguments.items() if torch.is_tensor(x)}
        kinds = dict.fromkeys(arguments, "i32") | pointers | dict.fromkeys(constants, "constexpr")
        aligned = {(attend.arg_names.index(name),): [["tt.divisibility", 16]] for name in pointers}
        source = triton.compiler.ASTSource(
            attend, {n: kinds[n] for n in attend.arg_names}, constants, aligned
        )
        kernel = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert kernel.asm["cubin"]
        # The most that a T4 and an L4 give to a block.
        assert kernel.metadata.shared <= (64 if capability == 75 else 99) * 1024


if __name__ == "__main__":
    if sys.argv[1] == "interpret":  # The interpreter has no bfloat16.
        from ramet.kernels import paged_triton

        cpu, paged_triton.MAX_SPLITS = torch.device("cpu"), 1
        for case in ("grouped", "window"):
            check("triton", case, torch.float32, cpu)
        check("triton", "all", torch.float16, cpu, fp8=True)
        paged_triton.MAX_SPLITS = 2
        for case in ("ungrouped", "all"):
            check("triton", case, torch.float32, cpu)
    else:
        compile_for(75, torch.float16, CASES["grouped"])
        compile_for(80, torch.bfloat16, CASES["all"])
        compile_for(89, torch.float16, {"heads": 8, "num_kv_heads": 4, "head_dim": 512})
        compile_for(90, torch.bfloat16, CASES["grouped"] | {"fp8": True})
        compile_for(90, torch.float32, CASES["window"])
