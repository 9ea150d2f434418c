"""Plot evaluations as Matplotlib figures, without using any global state."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import expit, ndtri

from earwitness.evaluation.metrics import Costs
from earwitness.evaluation.summary import Evaluation
from earwitness.runtime.arrays import Floats

_PERCENT_TICKS = np.array([0.01, 0.1, 0.5, 2, 5, 10, 20, 40, 60])
_DRAWN_STEP = 0.004  # in normal deviates: finer than a screen shows, and independent of the number of trials


def det_curves(evaluations: Mapping[str, Evaluation]) -> Figure:
    """Plot misses against false alarms on normal-deviate axes, and mark each system's minDCF point."""
    figure, axes = _new_axes(5.4, 5.2)
    limits = ndtri([0.0001, 0.7])
    lines = []
    for evaluation in evaluations.values():
        roc = evaluation.roc
        points = ndtri(np.clip([roc.false_alarms, roc.misses], 1e-6, 1 - 1e-6))
        moved = np.diff(np.round(points / _DRAWN_STEP), prepend=np.inf).any(axis=0)
        lines += axes.plot(*points[:, moved], linewidth=1.6)
        best = evaluation.costs.normalised(roc.misses, roc.false_alarms).argmin()
        axes.plot(*np.clip(points[:, best], *limits), "o", color=lines[-1].get_color(), clip_on=False)
    axes.plot(limits, limits, ":", color="0.6", linewidth=1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ndtri(_PERCENT_TICKS / 100), [f"{tick:g}" for tick in _PERCENT_TICKS])
    axes.set(xlim=limits, ylim=limits, xlabel="False alarms (%)", ylabel="Misses (%)", aspect="equal")
    axes.grid(color="0.92")
    _legend(axes, lines, evaluations, "upper right")
    return figure


def score_distributions(name: str, evaluation: Evaluation) -> Figure:
    """Plot a histogram of unit area for each kind of trial, and the Bayes threshold if it is in range."""
    figure, axes = _new_axes(5.4, 3.0)
    roc = evaluation.roc
    edges = np.histogram_bin_edges(roc.thresholds[[0, -1]], bins=80)
    for label, scores, colour in zip(evaluation.kinds[::-1], (roc.nontargets, roc.targets), ("C3", "C0"), strict=True):
        density = np.histogram(scores, edges, density=True)[0]
        axes.stairs(density, edges, fill=True, alpha=0.55, color=colour, label=label)
    if edges[0] < evaluation.costs.threshold < edges[-1]:
        axes.axvline(evaluation.costs.threshold, color="0.2", linestyle="--", linewidth=1, label="Bayes threshold")
    axes.set(xlabel="Score", ylabel="Density")
    axes.set_title(name, parse_math=False, fontsize="medium")
    axes.legend(frameon=False, fontsize="small")
    return figure


def tippett(evaluations: Mapping[str, Evaluation]) -> Figure:
    """Plot the share of targets (solid) and of non-targets (dashed) that score at or above each value."""
    figure, axes = _new_axes(5.4, 3.8)
    lines, shares = [], np.linspace(0, 1, 501)
    for evaluation in evaluations.values():
        lines += axes.plot(np.quantile(evaluation.roc.targets, shares), 100 * (1 - shares))
        axes.plot(np.quantile(evaluation.roc.nontargets, shares), 100 * (1 - shares), "--", color=lines[-1].get_color())
    axes.axvline(0, color="0.6", linestyle=":", linewidth=1)
    axes.set(xlabel="Log-likelihood ratio (solid: targets, dashed: non-targets)", ylabel="Trials at or above (%)")
    _legend(axes, lines, evaluations, "upper right")
    return figure


def bayes_errors(evaluations: Mapping[str, Evaluation]) -> Figure:
    """Plot actDCF (solid) and minDCF (dashed) against the prior log odds of a target."""
    figure, axes = _new_axes(5.4, 3.8)
    lines, log_odds = [], np.linspace(-8, 4, 241)
    applications = [Costs(prior) for prior in expit(log_odds)]
    for evaluation in evaluations.values():
        lines += axes.plot(log_odds, list(map(evaluation.roc.act_dcf, applications)))
        axes.plot(log_odds, list(map(evaluation.roc.min_dcf, applications)), "--", color=lines[-1].get_color())
    axes.axhline(1, color="0.6", linestyle=":", linewidth=1)
    axes.set(xlabel="Prior log odds (solid: actual, dashed: least)", ylabel="Normalised Bayes error", ylim=(0, 1.25))
    _legend(axes, lines, evaluations, "upper center")
    return figure


def trends(systems: Mapping[str, Floats], conditions: Sequence[str], across: str, up: str) -> Figure:
    """Plot a line with error bars for each system, given its values, lower ends and upper ends (3, conditions)."""
    figure, axes = _new_axes(9, 3.8)
    for at, (name, (values, low, high)) in enumerate(systems.items()):
        places = np.arange(len(conditions)) + 0.04 * (at - (len(systems) - 1) / 2)
        (line,) = axes.plot(places, values, "o-", markersize=3, linewidth=1.3, label=name)
        axes.vlines(places, low, high, color=line.get_color(), linewidth=0.8, alpha=0.4)
    axes.set_xticks(range(len(conditions)), conditions)
    axes.set(xlabel=across, ylabel=up, ylim=(0, None))
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    return figure


def scatters(panels: Mapping[str, Mapping[str, Floats]]) -> Figure:
    """Draw scatter plots side by side. Every panel has sets of points (N, 2) under the same names."""
    figure = Figure((3 * len(panels), 3.1), layout="constrained")
    for axes, (title, sets) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        dots = [
            axes.scatter(*points.T, s=5, color=colour, alpha=0.6, linewidths=0, rasterized=True)
            for points, colour in zip(sets.values(), ("0.6", "C0", "C3"), strict=False)
        ]
        axes.set(xticks=[], yticks=[], xlabel="LDA 1", ylabel="LDA 2")
        axes.set_title(title, fontsize="medium")
    legend = figure.legend(dots, list(sets), loc="outside lower center", ncols=len(dots), frameon=False, markerscale=3)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _legend(axes: Axes, lines: Sequence[Artist], names: Iterable[str], place: Any) -> None:
    """Add a legend. The names are users' text, so they are not parsed as mathematics."""
    for text in axes.legend(lines, list(names), loc=place).get_texts():
        text.set_parse_math(False)


def _new_axes(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
