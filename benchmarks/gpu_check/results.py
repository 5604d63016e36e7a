"""The results file: for each machine, the latest outcome of every check that has been started on it."""

import json
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.checks import Outcome
from benchmarks.gpu_check.machine import Machine

_FORMAT = "autopar-gpu-check"


def read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"format": _FORMAT, "runs": []}
    try:
        document = json.loads(path.read_bytes())
    except ValueError:
        document = None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a results file, and is left as it is. Give another path with --results.")
    return document


def record(path: Path, machine: Machine, part: str, check: str, outcome: Outcome, seconds: float) -> None:
    document = read(path)
    run = next((each for each in document["runs"] if each["machine"] == asdict(machine)), None)
    if run is None:
        run = {"machine": asdict(machine), "parts": {}}
        document["runs"].append(run)
    ended = datetime.now(UTC).isoformat(timespec="seconds")
    run["parts"].setdefault(part, {})[check] = asdict(outcome) | {"seconds": round(seconds, 1), "ended": ended}
    # JSON has no NaN or infinity, which a wrong result may well hold, so those become text.
    document = json.loads(json.dumps(document), parse_constant=str)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(json.dumps(document, indent=1) + "\n")
    draft.replace(path)
