"""Matplotlib figures of fooling runs. Each draws into what it is given, or into a new pyplot figure."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from ..display.pictures import FOOLED, NOT_FOOLED
from ..display.summary import class_title
from ..errors import SpoofError
from ..integers import whole_number
from ..models.labels import as_list, printable, resolve_targets
from ..pixels import to_picture
from ..results.result import Result
from .groups import Group, Pool, Runs

OneRun = Result | str | os.PathLike[str]
Line = tuple[str, np.ndarray, np.ndarray]  # a name, queries, and rows: the values, and then any band's two ends

_NAMED_CLASSES = 30  # the most that a heat map has room to name
_DASHES = ("-", "--", "-.", ":")  # so that lines can be told apart in grey print
_TILE_INCHES = 1.6


def curves(runs: Runs | Mapping[str, Runs], ax: Axes | None = None) -> Figure:
    """The median confidence against queries, in a band from the lower to the upper quartile of the classes."""
    return draw_curves(_lines_of(runs), ax)


def success(runs: Runs | Mapping[str, Runs], ax: Axes | None = None) -> Figure:
    """The share of the climbs that have succeeded, against queries."""
    return draw_success([(name, *group.success_curve()) for name, group in _lines_of(runs)], ax)


def objective(runs: Runs | Mapping[str, Runs], ax: Axes | None = None) -> Figure:
    """As `curves`, for the runs' objective."""
    lines = _lines_of(runs)
    if lacking := [name for name, group in lines if not group.has_objective]:
        raise SpoofError(f"{lacking[0]} has no history of an objective")
    return draw_objective(lines, ax)


def _lines_of(runs: Runs | Mapping[str, Runs]) -> list[tuple[str, Group]]:
    lines: list[tuple[str, Group]] = []
    for name, given in runs.items() if isinstance(runs, Mapping) else [(None, runs)]:
        for group in (groups := Pool(given).groups()):
            own = f"{name}" + "".join(
                f" ({mark})" for mark in group.marks() if mark.startswith(("screened", "stopped"))
            )
            named = own if len(groups) == 1 else f"{name}: {group.title}"
            lines.append((group.title if name is None else named, group))
    return lines


def heat_map(runs: Runs, ax: Axes | None = None) -> Figure:
    """Each class's confidence against queries, averaged over the seeds of one attack on one model."""
    group, *others = Pool(runs).groups()
    if others:
        raise SpoofError(f"a heat map takes the seeds of one setting, not {group.title} and {others[0].title}")
    return draw_heat_map(group, ax or _new_figure(4.8, 3.2).add_subplot())


def progress(
    result: OneRun, target: int | str | None = None, steps: Sequence[int] | None = None, figure: Figure | None = None
) -> Figure:
    """One SPOOF climb at several steps; by default, the one that ends at the median confidence."""
    moments = list(moments_of(_loaded(result), target, steps))
    figure = figure or _new_figure(_TILE_INCHES * len(moments), _TILE_INCHES + 0.7)
    figure.suptitle(_escaped(moments[0]["title"]), fontsize="medium")
    return _draw_tiles(figure, moments, len(moments))


def gallery(result: OneRun, count: int = 20, columns: int = 5, figure: Figure | None = None) -> Figure:
    """The first `count` images, captioned in green where the target is top-1."""
    result = _loaded(result)
    tiles = result.tiles(whole_number("count", count, 1, 400))
    columns = min(whole_number("columns", columns, 1), len(tiles))
    figure = figure or _new_figure(_TILE_INCHES * columns, (_TILE_INCHES + 0.4) * math.ceil(len(tiles) / columns))
    return _draw_tiles(figure, tiles, columns)


def draw_curves(lines: list[tuple[str, Group]], ax: Axes | None) -> Figure:
    return _draw_lines([_quartiles(name, group, "curve") for name, group in lines], ax, "Confidence", is_share=True)


def draw_objective(lines: list[tuple[str, Group]], ax: Axes | None) -> Figure:
    quartiles = [_quartiles(name, group, "objective_curve") for name, group in lines]
    return _draw_lines(quartiles, ax, "Objective", is_share=False)


def draw_success(lines: list[Line], ax: Axes | None) -> Figure:
    return _draw_lines(lines, ax, "Targets fooled", is_share=True)


def _quartiles(name: str, group: Group, field: str) -> Line:
    queries, values = group.curves(field)
    return name, queries.numpy(), values.nanquantile(values.new_tensor([0.5, 0.25, 0.75]), dim=0).numpy()


def _draw_lines(lines: list[Line], ax: Axes | None, what: str, is_share: bool) -> Figure:
    if not lines:
        raise SpoofError("no run was given")
    ax = ax or _new_figure(4.8, 3.2).add_subplot()
    handles = []
    ends = []
    for (_, queries, (middle, *band)), dashes in zip(lines, itertools.cycle(_DASHES)):
        handles += ax.plot(queries, middle, linestyle=dashes)
        if band:
            ax.fill_between(queries, *band, color=handles[-1].get_color(), alpha=0.18, linewidth=0)
        ends.append(max(float(queries[-1]), 1))
    if max(ends) > 10 * min(ends):
        ax.set_xscale("symlog", linthresh=10 ** math.floor(math.log10(max(min(ends) / 10, 1))))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.set(xlim=(0, max(ends)), xlabel="Queries per class", ylabel=what)
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    if is_share:
        ax.set_ylim(0, 1.02)
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.spines[["top", "right"]].set_visible(False)
    legend = ax.legend(handles, ["line"] * len(handles), frameon=False, fontsize="small")
    for text, (label, *_) in zip(legend.get_texts(), lines, strict=True):  # given later, a leading _ does not hide it
        text.set_text(_escaped(label))
    return _figure_of(ax)


def draw_heat_map(group: Group, ax: Axes) -> Figure:
    queries, confidence = group.curves()
    end = max(float(queries[-1]), 1)
    classes = group.classes.tolist()
    even = torch.linspace(0, end, 250, dtype=queries.dtype, device="cpu")
    columns = (torch.searchsorted(queries, even, right=True) - 1).clamp(min=0)
    extent = (0, end, len(classes) - 0.5, -0.5)
    shown = ax.imshow(
        confidence[:, columns].numpy(), vmin=0, vmax=1, aspect="auto", extent=extent, interpolation="none"
    )
    if len(classes) <= _NAMED_CLASSES:
        names = [_escaped(class_title(group.labels, index)) for index in classes]
        ax.set_yticks(range(len(classes)), names, fontsize="x-small")
    else:
        ticks = MaxNLocator(5, integer=True).tick_values(0, len(classes))
        rows = [int(row) for row in ticks if 0 <= row < len(classes)]
        ax.set_yticks(rows, [str(classes[row]) for row in rows])
    ax.set(xlabel="Queries per class", ylabel="Class")
    ax.set_title(_escaped(f"{group.attack}\n{group.model}"), fontsize="medium")
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    _figure_of(ax).colorbar(shown, ax=ax, format=PercentFormatter(1), label="Confidence")
    return _figure_of(ax)


def moments_of(result: Result, target: int | str | None, steps: Sequence[int] | None) -> Iterable[dict[str, Any]]:
    """Only the history's steps have a known confidence, so each step is taken back to the last of those."""
    if target is None:
        row = int(result.confidence.nan_to_num().argsort()[len(result) // 2])
    else:
        (index,) = resolve_targets([target], result.labels).tolist()
        if index not in result.targets:
            raise SpoofError(f"class {index} is not among this run's targets")
        row = result.targets.tolist().index(index)
    result.images_at(0, [row])  # refuses a run that cannot be replayed
    known = result.history.steps
    last = int(result.queries[row])
    wanted = [round(last * share) for share in (0, 1 / 8, 1 / 4, 1 / 2, 1)] if steps is None else as_list(steps)
    places = {int((known <= whole_number("a step", step, 0, int(known[-1]))).sum()) - 1 for step in wanted}
    if steps is None:
        places = {*places, int((known < last).sum())}
    if not places:
        raise SpoofError("steps is empty")
    screened = ", screened" if result.config.get("screened") else ""
    title = class_title(result.labels, int(result.targets[row])) + screened
    for place in sorted(places):
        step = min(int(known[place]), last)
        yield {
            "title": title,
            "image": result.images_at(step, [row])[0],
            "caption": f"step {step:,}\n{result.history.confidence[row, place]:.2%}",
            "success": bool(result.history.success[row, place]),
        }


def _loaded(run: OneRun) -> Result:
    if not isinstance(run, Result | str | os.PathLike):
        raise SpoofError(f"this figure takes one Result or its folder, not a {type(run).__name__}")
    return run if isinstance(run, Result) else Result.load(run)


def _draw_tiles(figure: Figure, tiles: list[dict[str, Any]], columns: int) -> Figure:
    places = figure.subplots(math.ceil(len(tiles) / columns), columns, squeeze=False).flatten()
    for ax in places:
        ax.set_axis_off()
    for ax, tile in zip(places, tiles, strict=False):
        # With no interpolation, PDF and SVG files hold the very pixels.
        ax.imshow(np.asarray(to_picture(tile["image"])), cmap="gray", vmin=0, vmax=255, interpolation="none")
        ax.set_title(_escaped(tile["caption"]), fontsize="small", color=FOOLED if tile["success"] else NOT_FOOLED)
    return figure


def _new_figure(width: float, height: float) -> Figure:
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), dpi=160, layout="constrained")  # a tile has over 224 pixels


def _figure_of(ax: Axes) -> Figure:
    figure: Any = ax.figure
    return figure.figure  # type: ignore[no-any-return]


def _escaped(text: str) -> str:
    """Matplotlib would read what stands between two dollars as a formula."""
    return "\n".join(map(printable, str(text).split("\n"))).replace("$", r"\$")
