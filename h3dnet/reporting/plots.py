"""Plots of error against view count and against time."""

import io
from collections.abc import Mapping, Sequence
from statistics import fmean

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from h3dnet.reporting.results import Result, compute_mean, group_results

Lines = Mapping[str, Sequence[tuple[float, float]]]


def plot_error_by_views(results: Sequence[Result]) -> bytes:
    """Return a PNG. A view set with a failed job is omitted."""
    panels = {}
    for title, name in (("Face error (mm)", "face_mm"), ("Head error (mm)", "head_mm")):
        lines: dict[str, list[tuple[float, float]]] = {method: [] for method in group_results(results, "method")}
        for (method, _), group in group_results(results, "method", "views").items():
            if (error := compute_mean(group, name)) is not None and group[0].view_count:
                lines[method].append((group[0].view_count, error))
        panels[title] = lines
    return _plot_panels(panels, "Views", sorted({result.view_count for result in results if result.view_count}))


def plot_error_by_time(results: Sequence[Result]) -> bytes:
    """Return a PNG for the smallest view set: a line for runs that recorded a curve, and a point for other runs."""
    views = min(results, key=lambda result: result.view_count or float("inf")).views
    lines: dict[str, list[tuple[float, float]]] = {method: [] for method in group_results(results, "method")}
    for method, group in group_results((result for result in results if result.views == views), "method").items():
        error, pose_s, fit_s = (compute_mean(group, name) for name in ("face_mm", "seconds.place", "seconds.fit"))
        if error is not None and pose_s is not None and fit_s is not None:
            stages = zip(*(result.curve for result in group), strict=False)
            curve = [(fmean(p["seconds"] for p in stage), fmean(p["face_mm"] for p in stage)) for stage in stages]
            lines[method] = curve or [(pose_s + fit_s, error)]
    return _plot_panels({f"Face error at {views} (mm)": lines}, "Pose estimation and fitting time (s)", None)


def _plot_panels(panels: Mapping[str, Lines], x_label: str, ticks: Sequence[int] | None) -> bytes:
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(1.5 + 4.5 * len(panels), 4), layout="constrained")
        legend: dict[str, Line2D] = {}
        for axes, (title, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
            artists = {
                method: axes.plot(*zip(*sorted(points), strict=True), "o-", markersize=4, color=f"C{index}")[0]
                for index, (method, points) in enumerate(lines.items())
                if points
            }
            axes.set(xlabel=x_label, ylabel=title)
            if artists:
                axes.set(xscale="log", yscale="log")
                legend |= artists
                for axis in (axes.xaxis, axes.yaxis):
                    axis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
                    axis.set_major_formatter(FormatStrFormatter("%g"))
                    axis.set_minor_formatter(NullFormatter())
            if ticks:
                axes.set_xticks(ticks)
            axes.grid(alpha=0.25)
        if legend:
            figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=2, frameon=False)
        figure.savefig(png := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
    return png.getvalue()
