"""Plan files: a strategy for `compile`, with a record of what was predicted for it and on which cluster."""

import json
import os
from dataclasses import fields
from typing import Any

from autopar.cost_models.hardware import Cluster
from autopar.formats.cluster import cluster_fields
from autopar.formats.documents import write_document
from autopar.formats.plan import VERSION
from autopar.strategy import Strategy, read_strategy

__all__ = ["read_strategy", "strategy_fields", "write_plan"]


def strategy_fields(strategy: Strategy) -> dict[str, Any]:
    """Every field, as a copy made of JSON's types."""
    # A degree may be one of numpy's integers.
    return json.loads(json.dumps({each.name: getattr(strategy, each.name) for each in fields(strategy)}, default=int))


def write_plan(
    path: str | os.PathLike[str],
    strategy: Strategy,
    step_seconds: float,
    peak_bytes: int,
    cluster: Cluster | str | os.PathLike[str],
) -> None:
    content = {
        "version": VERSION,
        "strategy": strategy_fields(strategy),
        "step_seconds": float(step_seconds),
        "peak_bytes": int(peak_bytes),
        "cluster": cluster_fields(Cluster.load(cluster)),
    }
    write_document(path, json.dumps(content, indent=2, allow_nan=False) + "\n")
