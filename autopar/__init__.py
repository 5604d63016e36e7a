"""A static-graph auto-parallel compiler for PyTorch training. What is not listed here is private."""

from autopar import integrations
from autopar.checkpoint import full_optimizer_state_dict, load, save
from autopar.cost_models.hardware import Cluster
from autopar.errors import AutoparError
from autopar.loading.deferred import deferred
from autopar.module.entry import compile
from autopar.module.parallel_module import ParallelModule, full_state_dict
from autopar.module.pretrained import from_pretrained
from autopar.module.statistics import parameter_statistics
from autopar.passes.user_pass.definition import Pass
from autopar.planner.api import Plan, estimate, plan
from autopar.strategy import Strategy
from autopar.verification import verify

__all__ = [
    "AutoparError",
    "Cluster",
    "ParallelModule",
    "Pass",
    "Plan",
    "Strategy",
    "compile",
    "deferred",
    "estimate",
    "from_pretrained",
    "full_optimizer_state_dict",
    "full_state_dict",
    "integrations",
    "load",
    "parameter_statistics",
    "plan",
    "save",
    "verify",
]
