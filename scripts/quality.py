"""Measure accuracy on real people and scans, compare it with the saved baseline, and draw sheets of the heads."""

import argparse
import json
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing import Pool
from pathlib import Path
from statistics import fmean, stdev

from people import write_sheets
from quality_cases import Group, Metrics, build_groups, find_runs, reconstruct_group, score_run

type Results = dict[str, list[dict[str, Metrics]]]
"""Maps a group to a list, by seed, of its captures' metrics."""

BASELINE = Path(__file__).with_name("quality_baseline.json")
DEFAULT_GROUPS = ("people", "scanned", "wild", "V3", "V32")
QUICK_STRIDES = {"people": 3, "scanned": 2, "V3": 2}
ITEMISED_GROUPS = ("scanned", "wild", "room")
COUNTS = ("failed", "rejected_images", "accepted_swaps")
HIGHER_IS_BETTER = "outline_iou"
NOISE_SIGMAS = 3


def compute_figures(group: str, metrics: Mapping[str, Metrics]) -> dict[str, float]:
    """Reduce one seed's metrics to means and worst cases, or to each capture's values in a heterogeneous group."""
    figures: dict[str, float] = {}
    for name in dict.fromkeys(name for values in metrics.values() for name in values):
        values = {capture: values[name] for capture, values in metrics.items() if name in values}
        if name in COUNTS:
            figures[name] = sum(values.values())
        elif group in ITEMISED_GROUPS and name != "fit_seconds":
            figures |= {f"{name} {capture}": value for capture, value in values.items()}
        else:
            figures[name] = fmean(values.values())
            if name != "fit_seconds":
                figures[f"{name} worst"] = (min if name == HIGHER_IS_BETTER else max)(values.values())
    return figures


def compare_results(results: Results, baseline: Results) -> tuple[list[str], bool]:
    """Return the lines of a table, and whether any accuracy figure is worse by more than the noise between seeds."""
    lines, has_regression = [f"{'':54}{'now':>9}{'baseline':>10}{'noise':>9}"], False
    for group, seeds in results.items():
        current = [compute_figures(group, seed) for seed in seeds]
        saved = [
            compute_figures(group, {capture: seed[capture] for capture in seeds[0] if capture in seed})
            for seed in baseline.get(group, ())
        ]
        for name in dict.fromkeys(name for figures in current for name in figures):
            values, expected = ([figures[name] for figures in runs if name in figures] for runs in (current, saved))
            line = f"{group:14}{name:40}{fmean(values):9.3f}"
            if len(expected) > 1:
                noise = NOISE_SIGMAS * stdev(expected) * (1 / len(values) + 1 / len(expected)) ** 0.5
                loss = (fmean(values) - fmean(expected)) * (-1 if name.startswith(HIGHER_IS_BETTER) else 1)
                is_worse = loss > noise and name != "fit_seconds"  # Times depend on the machine.
                line += f"{fmean(expected):10.3f}{noise:9.3f}" + "  WORSE" * is_worse
                has_regression |= is_worse
            lines.append(line)
    return lines, has_regression


def measure_groups(groups: Mapping[str, Group], arguments: argparse.Namespace) -> Results:
    results: Results = {name: [] for name in groups}
    sys.path.append(str(arguments.benchmark / "tools"))
    with Pool() as pool:
        for seed in arguments.seeds:
            for name, group in groups.items():
                output, started = arguments.out / f"seed-{seed}" / name, time.perf_counter()
                prepared = arguments.prepared and arguments.prepared / name
                reconstruct_group(group, output, prepared, [f"seed={seed}", *arguments.options])
                print(f"{name}, seed {seed}: {time.perf_counter() - started:.0f} s", flush=True)
                runs = find_runs(output)
                scores = pool.starmap(score_run, [(case, runs.get(key)) for key, case in group.captures.items()], 1)
                results[name].append(dict(zip(group.captures, scores, strict=True)))
                (arguments.out / "results.json").write_text(json.dumps(results))
                if arguments.sheets and seed == arguments.seeds[0]:
                    write_sheets(list(runs.values()), arguments.out / name)
    return results


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", type=Path, help="the directory with data/ and the independent scorers in tools/")
    parser.add_argument("options", nargs="*", help="passed to h3dnet reconstruct, such as method.weights.shading=0")
    parser.add_argument("--groups", nargs="+", default=DEFAULT_GROUPS, help="see build_groups in quality_cases.py")
    parser.add_argument("--quick", action="store_true", help="a subset that takes three minutes on two cores")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--prepared", type=Path, help="caches prepared scenes, for comparing fits alone")
    parser.add_argument("--no-sheets", dest="sheets", action="store_false")
    parser.add_argument("--save", action="store_true", help="replace the baseline of these groups; use three seeds")
    parser.add_argument("--out", type=Path, default="runs/quality", help="its earlier results are replaced")
    return parser.parse_intermixed_args(argv)


def main() -> None:
    arguments = parse_arguments()
    available = build_groups(arguments.benchmark.resolve() / "data")
    strides = QUICK_STRIDES if arguments.quick else dict.fromkeys(arguments.groups, 1)
    groups = {
        name: available[name]._replace(captures=dict(list(available[name].captures.items())[::stride]))
        for name, stride in strides.items()
    }
    results = measure_groups(groups, arguments)
    baseline = json.loads(BASELINE.read_text()) if BASELINE.exists() else {}
    lines, has_regression = compare_results(results, baseline)
    print("\n".join(lines))
    if arguments.save:
        BASELINE.write_text(json.dumps(baseline | results) + "\n")
    sys.exit(has_regression)


if __name__ == "__main__":
    main()
