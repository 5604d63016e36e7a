"""Tiny models and data, and the environment in which a library finds the pool's ranks."""

import math
import os
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
import transformers

VOCABULARY, LENGTH, GLOBAL_BATCH = 48, 7, 4
TOLERANCE = 1e-5


def llama(dtype=torch.float64, layers=1, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": layers, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes, **options)).to(dtype)


def lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(llama(), LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"]))


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **sizes)).double()


def samples(count):
    """They have from none to all of their labels."""
    rows = torch.randint(VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(count))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(LENGTH) <= index % LENGTH, -100)}
        for index, row in enumerate(rows)
    ]


@contextmanager
def as_under_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, launch | {"MASTER_ADDR": "127.0.0.1"}), fresh_accelerate():
        yield


@contextmanager
def fresh_accelerate():
    """Accelerate keeps its state in its classes, and a process here serves many jobs."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    yield


def dp_size(strategy):
    return dist.get_world_size() // math.prod(strategy.get(axis, 1) for axis in ("tp", "pp", "cp"))


def traces(model):
    """How many were made. No call may have run eagerly."""
    assert "run eagerly" not in (explanation := model.explain()), explanation
    return len(model._engine.traces.history)
