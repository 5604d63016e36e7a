"""Score the output of predict_runs.py against its measured columns, and refit the cost model's GPU constants."""

import argparse
import gc
from collections import Counter, defaultdict
from dataclasses import asdict, astuple
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
from predict_runs import Run, cluster_of, estimates, read_rows
from published.emulation import repriced
from published.fitting import fit, slopes_of, weights_of

from autopar.cost_models.constants import FITTED, Constants
from autopar.planner.estimator import Estimate

Row = dict[str, str]
_SMALLEST_SWEEP = 8


def _summary(errors: np.ndarray) -> str:
    if not len(errors):
        return "0 | | | |"
    sizes = abs(errors)
    return f"{len(errors)} | {np.median(sizes):.1%} | {sizes.mean():.1%} | {np.median(errors):+.1%} | {sizes.max():.1%}"


def _errors(rows: list[Row], predicted: str, measured: str) -> np.ndarray:
    return np.array([float(row[predicted]) / float(row[measured]) - 1 for row in rows if row[measured]])


def _sweeps(rows: list[Row]) -> dict[str, list[int]]:
    """The rows that are strategies for one job."""
    sweeps: dict[str, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        sweeps[" ".join(row[k] for k in ("source", "model", "seq_len", "gpu", "gpus", "global_batch"))].append(index)
    return {job: own for job, own in sweeps.items() if len(own) >= _SMALLEST_SWEEP}


def _print_first_picks(rows: list[Row], predicted: np.ndarray, measured: np.ndarray) -> None:
    print("\n| Sweep | runs | our first is slower than the best by |")
    for job, own in _sweeps(rows).items():
        print(f"| {job} | {len(own)} | {measured[own][predicted[own].argmin()] / measured[own].min() - 1:.1%} |")


def _column(rows: list[Row], name: str) -> np.ndarray:
    return np.array([float(row[name]) for row in rows])


def score(rows: list[Row]) -> None:
    print("| Step time | runs | median | mean | bias | worst |")
    groups: dict[str, list[Row]] = {"all": rows}
    for row in rows:
        groups.setdefault(row["source"], []).append(row)
    groups |= {"pp=1": [row for row in rows if row["pp"] == "1"], "pp>1": [row for row in rows if row["pp"] != "1"]}
    for label, own in groups.items():
        print(f"| {label} | {_summary(_errors(own, 'predicted_step_seconds', 'step_seconds'))} |")
    timed = [row for row in rows if row["step_seconds"]]
    measured = _column(timed, "step_seconds")
    low, predicted, high = (_column(timed, f"predicted_{each}_seconds") for each in ("low", "step", "high"))
    print(f"\n{np.mean((low <= measured) & (measured <= high)):.0%} of the measured steps lie in their range.")
    _print_first_picks(timed, predicted, measured)
    print("\n| Memory | runs | median | mean | bias | worst |")
    groups = {}
    for row in (row for row in rows if row["peak_memory_gib"]):
        label = f"{row['source']}, {row['memory_kind'] or 'whole device'}, pp{'=' if row['pp'] == '1' else '>'}1"
        groups.setdefault(label, []).append(row)
    for label, own in groups.items():
        column = "predicted_memory_gib" if own[0]["memory_kind"] else "predicted_device_gib"
        print(f"| {label} | {_summary(_errors(own, column, 'peak_memory_gib'))} |")
    print()
    for (measured, predicted), count in Counter((row["outcome"], row["predicted_outcome"]) for row in rows).items():
        print(f"{count} runs ended {measured} and are predicted {predicted}")


def formula_seconds(run: Run) -> float:
    """The usual estimate from FLOPs, at the data sheet's rate. A fit gives it one constant, the share of that rate."""
    matrices = 2 + 2 * run.kv_heads / run.heads + (3 if run.arch == "llama" else 2) * run.ffn_hidden / run.hidden
    per_token = 2 * run.hidden * (run.layers * (matrices * run.hidden + run.seq_len) + run.vocab)
    flops = per_token * (4 if run.recompute == "full" else 3) * run.seq_len * run.global_batch
    bubble = 1 + (run.pp - 1) / (run.rounds * run.virtual_stages)
    return flops * bubble / (run.dp * run.tp * run.pp * cluster_of(run).device.peak_flops_16)


def _seconds(run: Run, found: Estimate, constants: Constants) -> float:
    return repriced(found.prediction, cluster_of(run, constants)).step_seconds


def _quantiles(values: np.ndarray, weights: np.ndarray, shares: list[float]) -> list[float]:
    order = values.argsort()
    return np.interp(shares, np.cumsum(weights[order]) / weights.sum(), values[order]).tolist()


def refit(rows: list[Row]) -> None:
    """A fit is linearised at the present constants. What it finds is then scored by the cost model itself."""
    rows = [row for row in rows if row["step_seconds"]]
    measured, sources = _column(rows, "step_seconds"), np.array([row["source"] for row in rows])
    runs, pricers, linear = [], [], []
    for run, found in estimates(rows):
        runs.append(run)
        pricers.append(partial(_seconds, run, found))
        linear.append((found.step_seconds, *slopes_of(pricers[-1], found.step_seconds)))
        gc.freeze()
    present, slopes = np.array(linear)[:, 0], np.array(linear)[:, 1:]
    errors, formula = np.log(present / measured), np.array(list(map(formula_seconds, runs))) / measured
    unseen, by_formula, folds = np.zeros(len(rows)), np.zeros(len(rows)), []
    for source in np.unique(sources):
        own = sources == source
        folds.append(fit(errors[~own], slopes[~own], sources[~own]))
        unseen[own] = [pricers[index](folds[-1]) for index in np.flatnonzero(own)]
        by_formula[own] = formula[own] / _quantiles(formula[~own], weights_of(sources[~own]), [0.5])[0] - 1

    print("\n| Constant | now | fitted | least without a source | most |")
    columns = zip(asdict(FITTED).items(), astuple(fit(errors, slopes, sources)), *map(astuple, folds), strict=True)
    for (name, now), fitted, *others in columns:
        print(f"| {name} | {now:.3g} | {fitted:.3g} | {min(others):.3g} | {max(others):.3g} |")
    print("\n| Left out | runs | median | mean | bias | worst | FLOP formula: runs | median | mean | bias | worst |")
    for source in (*np.unique(sources), "all"):
        own = (sources == source) | (source == "all")
        print(f"| {source} | {_summary((unseen / measured - 1)[own])} | {_summary(by_formula[own])} |")
    _print_first_picks(rows, unseen, measured)
    ratios = measured / unseen
    gaps = [abs(np.log(ratios[a] / ratios[b])) for own in _sweeps(rows).values() for a, b in combinations(own, 2)]
    print("\nLIKELY_RANGE = ({:.2f}, {:.2f})".format(*_quantiles(ratios, weights_of(sources), [0.1, 0.9])))
    if gaps:
        print(f"TIE_SHARE = {np.median(gaps):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("predictions", type=Path, help="what predict_runs.py wrote")
    parser.add_argument("--refit", action="store_true", help="also fit the constants, with each source left out")
    arguments = parser.parse_args()
    rows = read_rows(arguments.predictions) if arguments.predictions.is_file() else []
    if not rows or "predicted_low_seconds" not in rows[0]:
        parser.error(f"{arguments.predictions} has no predictions. Write it with predict_runs.py.")
    score(rows)
    if arguments.refit:
        refit(rows)


if __name__ == "__main__":
    main()
