"""From a pass's first pack to its last, the host never does what would make it wait for a GPU."""

from dataclasses import replace

import pytest
import torch
from helpers.experts import save_mixture
from helpers.tiny import CPU, groups_for, make_learner, thorough
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ramet.kernels import attention
from ramet.learner.microbatch import MicroBatchRunner
from ramet.models import device, grouped

aten = torch.ops.aten
READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def tensors_in(*values):
    """The dense ones. Only a CPU gives the embedding a sparse gradient."""
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and not x.is_sparse]


class PretendDevice(TorchDispatchMode):
    """Follows which of the CPU's tensors would be on a GPU, and fails where the host would wait.

    On the device are the model, what `upload` gives, and whatever is computed from those. On the
    host is all other data, so an operation on both kinds shows a copy that was not `upload` or
    `Download`. What a factory such as `zeros` makes can be on either.
    """

    def __init__(self):
        super().__init__()
        self.places, self.depth, self.packs = {}, 0, 0

    def place(self, tensor):
        return self.places.get(StorageWeakRef(tensor.untyped_storage()), "host")

    def mark(self, tensor, place):
        self.places[StorageWeakRef(tensor.untyped_storage())] = place
        return tensor

    def refuse(self, what):
        assert not self.depth, f"the host would wait for {what}"

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not self.depth:
            return result
        inputs = tensors_in(args, kwargs)
        places = {self.place(tensor) for tensor in inputs}
        if "device" in places:
            is_read = bool(READS & set(function.tags))
            if function.overloadpacket in INDEXING:
                is_read = any(index.dtype == torch.bool for index in tensors_in(args[1]))
            # A kernel takes a host's tensor of no dimensions as a number.
            if is_read or any(self.place(tensor) == "host" and tensor.dim() for tensor in inputs):
                self.refuse(function)
        place = next((place for place in ("device", "host") if place in places), "either")
        for tensor in tensors_in(result):
            self.mark(tensor, place)
        return result


@pytest.fixture
def pretend(monkeypatch):
    mode, packs_of = PretendDevice(), MicroBatchRunner._packs

    def watched_packs(runner, model, share):
        for tensor in (*model.parameters(), *model.buffers()):
            mode.mark(tensor, "device")
        packs, dummies = packs_of(runner, model, share)

        def watched():
            mode.depth += 1
            for pack in packs:
                mode.packs += 1
                yield pack
            mode.depth -= 1

        return watched(), dummies

    def flash(layer, query, key, value, query_starts, key_starts, longest):
        assert mode.place(query_starts) == mode.place(key_starts) == "device"
        return query * key.mean() + value.mean()

    def guard(owner, name, waits):
        method = getattr(owner, name)

        def guarded(self, *arguments, **keywords):
            if waits(self):
                mode.refuse(name)
            return method(self, *arguments, **keywords)

        monkeypatch.setattr(owner, name, guarded)

    for name in ("tolist", "numpy", "cpu"):  # On a CPU, these dispatch nothing.
        guard(torch.Tensor, name, lambda tensor: mode.place(tensor) == "device")
    guard(device.Download, "wait", lambda _: True)
    monkeypatch.setattr(device, "pinned", lambda tensor, _: mode.mark(tensor.clone(), "device"))
    monkeypatch.setattr(attention, "varlen_attention", flash)
    monkeypatch.setattr(MicroBatchRunner, "_packs", watched_packs)
    return mode


def assert_never_waits(pretend, path, settings):
    settings = {"rollout.max_tokens": 10, "optim.minibatches": 2, **settings}
    learner = make_learner(path, settings, pack_tokens=30, mixed=True)
    groups, _ = groups_for(learner.policy)
    models = [learner.policy, *(vars(part).get("model") for part in learner.components)]
    for model in filter(None, models):
        policy = getattr(model, "backbone", model)
        policy.kernels = replace(policy.kernels, packs="varlen")
    with pretend:
        metrics = learner.step(1, groups).metrics
    assert pretend.packs > 4
    assert metrics["train/grad_norm"] > 0


@pytest.mark.parametrize(
    "algorithm",
    [
        {"name": "grpo"},
        {"name": "ppo", "kl": 0.1, "entropy": 0.1},
        {"name": "sdpo"},
        *(thorough({"name": name}) for name in ("gspo", "cispo", "dppo")),
    ],
    ids=lambda algorithm: algorithm["name"],
)
def test_no_pack_of_a_step_waits_for_the_device(pretend, llama, algorithm):
    settings = {f"algorithm.{key}": value for key, value in algorithm.items()}
    if algorithm["name"] == "sdpo":
        settings |= {"teacher.loss": "top_k", "teacher.max_dissent": 1}
    assert_never_waits(pretend, llama, settings)


def test_nor_does_a_mixture_with_its_router_loss(pretend, tmp_path, monkeypatch):
    def as_on_a_gpu(rows, weight, ends, is_transposed):
        matrices = weight.to(rows.dtype)
        return grouped._grouped_mm(rows, matrices if is_transposed else matrices.mT, ends)

    monkeypatch.setattr(grouped._CpuMatmul, "apply", as_on_a_gpu)
    assert_never_waits(pretend, save_mixture(tmp_path, "qwen3_moe"), {"algorithm.router_loss": 0.1})


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.unique(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x + torch.tensor([1, 2], device=CPU),
        lambda x: device.Download(x).wait(),
    ],
)
def test_the_pretended_device_notices_a_wait(pretend, wait):
    pretend.depth = 1
    with pretend, pytest.raises(AssertionError, match="the host would wait"):
        wait(device.upload(torch.ones(2), CPU) * 2)
