"""The systems in the race. To add one, write a function from model to `Trainer` and give it a row in `CONTENDERS`."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from workload import LEARNING_RATE, Batch, Mixture, Workload, build_optimizer


@dataclass
class Trainer:
    """The usual training loop."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    clips: bool = False

    def step(self, batch: Batch) -> float:
        loss = self.model(**batch).loss
        self.update(loss)
        return loss.item()

    def update(self, loss: Tensor) -> None:
        loss.backward()
        if self.clips:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def finish(self) -> None:
        """Wait for what the last step left running, so that it is not charged to the next contender."""

    def collectives_per_step(self) -> int | None:
        return None


class FairScaleTrainer(Trainer):
    def update(self, loss: Tensor) -> None:
        loss.backward()
        self.optimizer.step()
        # The optimizer's zero_grad would cut the gradients loose from their buckets and silently train wrongly.
        self.model.zero_grad(set_to_none=True)


class DeepSpeedTrainer(Trainer):
    def update(self, loss: Tensor) -> None:
        self.model.backward(loss)
        self.model.step()


class DTensorTrainer(Trainer):
    def step(self, batch: Batch) -> float:
        with loss_parallel():  # the logits stay split, as autopar's do
            return super().step(batch)


class AutoparTrainer(Trainer):
    def finish(self) -> None:
        self.model._engine.weights.flush()

    def collectives_per_step(self) -> int | None:
        if "forward" not in self.model.graphs:
            return None
        nodes = (node for module in self.model.graphs.values() for node in module.graph.nodes)
        return sum(getattr(node.target, "__name__", "").startswith("start_") for node in nodes)


def without_communication(model: nn.Module) -> Trainer:
    return Trainer(model, build_optimizer(model.parameters()))


def with_ddp(model: nn.Module) -> Trainer:
    return Trainer(DistributedDataParallel(model, gradient_as_bucket_view=True), build_optimizer(model.parameters()))


def with_compiled_ddp(model: nn.Module) -> Trainer:
    trainer = with_ddp(model)
    return Trainer(torch.compile(trainer.model), trainer.optimizer)


def with_zero_redundancy(model: nn.Module) -> Trainer:
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, lr=LEARNING_RATE, fused=True
    )
    return Trainer(wrapped, optimizer)


def with_fsdp2(model: nn.Module, *, reshard: bool) -> Trainer:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=reshard)
    # Backward starts with the root's head, so FSDP2's own default is not to reshard the root.
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    return Trainer(model, build_optimizer(model.parameters()))


def with_dtensor(model: nn.Module) -> Trainer:
    """Megatron's layout, written by hand for this model."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    whole = {"hidden_states": Replicate()}
    for layer in model.model.layers:
        plan = {
            # With one DTensor as their input, sibling projections share one all-reduce in backward.
            "self_attn": PrepareModuleInput(input_kwarg_layouts=whole, desired_input_kwarg_layouts=whole),
            "mlp": PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate()),
            **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
            **{f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
            "self_attn.o_proj": RowwiseParallel(),
            "mlp.down_proj": RowwiseParallel(),
        }
        parallelize_module(layer, mesh, plan)
    ends = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(use_local_output=False),
    }
    parallelize_module(model, mesh, ends)
    # One fused call cannot mix DTensors with the norms' plain weights.
    groups = [[each for each in model.parameters() if isinstance(each, DTensor) == split] for split in (True, False)]
    return DTensorTrainer(model, build_optimizer({"params": group} for group in groups))


def with_fairscale(model: nn.Module) -> Trainer:
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS

    optimizer = OSS(model.parameters(), torch.optim.AdamW, lr=LEARNING_RATE, fused=True)
    return FairScaleTrainer(ShardedDataParallel(model, optimizer), optimizer)


def with_deepspeed(model: nn.Module, *, stage: int) -> Trainer:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,  # feeds only its throughput log
        "gradient_clipping": 0.0,
        # DDP's 25 MiB, in elements. The default bucket is 2 GB, which would be most of its peak memory.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 25 * 2**20 // 4},
    }
    engine, optimizer, *_ = deepspeed.initialize(
        model=model, optimizer=build_optimizer(model.parameters()), config=config
    )
    return DeepSpeedTrainer(engine, optimizer)


def with_autopar(model: nn.Module, example: Batch | None = None, **strategy: Any) -> Trainer:
    import autopar

    model = autopar.compile(model, autopar.Strategy(**strategy), example_inputs=example)
    return AutoparTrainer(model, build_optimizer(model.parameters()))


@dataclass(frozen=True)
class Contender:
    name: str  # for --only and the JSON file
    title: str
    prepare: Callable[..., Trainer]  # takes the model
    package: str = "torch"
    rivals: tuple[str, ...] = ()  # the report gives this contender's speed-up over each
    tensor_parallel: bool = False
    needs_example: bool = False  # `prepare` also takes a batch

    def batch(self, workload: Workload) -> Batch:
        """Tensor-parallel ranks work together on rank 0's batch."""
        return workload.batch(0 if self.tensor_parallel else dist.get_rank())

    def takes(self, workload: Workload) -> bool:
        """Those that have no use for the stock `clip_grad_norm_` sit out the workloads that clip."""
        if self.name == "autopar-ep" or isinstance(workload.model, Mixture):
            return isinstance(workload.model, Mixture) and not self.tensor_parallel
        if self.name == "autopar-skip":
            return bool(workload.lengths)
        return not workload.clips or (self.package in ("torch", "autopar") and not self.tensor_parallel)

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def ours(name: str, title: str, rivals: tuple[str, ...] = (), **strategy: Any) -> Contender:
    is_split = "tp" in strategy
    prepare = partial(with_autopar, **strategy)
    return Contender(
        name, title, prepare, "autopar", rivals, tensor_parallel=is_split, needs_example=is_split or "ep" in strategy
    )


# Its ranks never average their gradients, so it is the floor for time and its loss is its own.
BASELINE = Contender("local", "No communication", without_communication)

CONTENDERS = {
    contender.name: contender
    for contender in (
        BASELINE,
        Contender("ddp", "DDP", with_ddp),
        Contender("ddp-compile", "DDP with torch.compile", with_compiled_ddp),
        Contender("zero-redundancy", "ZeroRedundancyOptimizer", with_zero_redundancy),
        Contender("fsdp2", "FSDP2 without resharding", partial(with_fsdp2, reshard=False)),
        Contender("fsdp2-reshard", "FSDP2 with resharding", partial(with_fsdp2, reshard=True)),
        Contender("fairscale", "FairScale ShardedDataParallel", with_fairscale, "fairscale"),
        Contender("deepspeed-2", "DeepSpeed stage 2", partial(with_deepspeed, stage=2), "deepspeed"),
        Contender("deepspeed-3", "DeepSpeed stage 3", partial(with_deepspeed, stage=3), "deepspeed"),
        ours("autopar-0", "autopar stage 0", ("ddp",), zero=0),
        ours("autopar-1", "autopar stage 1", ("zero-redundancy",), zero=1),
        ours(
            "autopar-2",
            "autopar stage 2",
            ("ddp", "ddp-compile", "fsdp2", "fairscale", "deepspeed-2", "autopar-greedy"),
            zero=2,
        ),
        ours("autopar-skip", "autopar stage 2, skip_padding", ("ddp", "fsdp2"), zero=2, skip_padding=True),
        ours("autopar-ep", "autopar stage 2, ep=2", ("ddp", "fsdp2"), zero=2, ep=2),
        ours("autopar-3", "autopar stage 3", ("fsdp2-reshard", "deepspeed-3"), zero=3),
        ours("autopar-eager", "autopar stage 3, eager", ("fsdp2-reshard", "autopar-3"), zero=3, capture="eager"),
        ours("autopar-inductor", "autopar stage 2 with Inductor", ("ddp-compile",), zero=2, compiler="inductor"),
        ours("autopar-greedy", "autopar stage 2, greedy, no buckets", zero=2, partition="greedy", bucket_mb=0),
        Contender("dtensor-tp", "DTensor tp=2", with_dtensor, tensor_parallel=True),
        ours("autopar-tp", "autopar tp=2", ("dtensor-tp",), tp=2, sequence_parallel=False),
        ours(
            "autopar-sp", "autopar tp=2, sequence parallel", ("dtensor-tp", "autopar-tp"), tp=2, sequence_parallel=True
        ),
    )
}
