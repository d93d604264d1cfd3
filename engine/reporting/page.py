"""One self-contained page for any number of runs and transfer studies."""

import collections
import io
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..display.html import data_address, image_address, render
from ..display.table import Table
from ..errors import SpoofError
from ..logs import logger
from ..models.description import summarise_model
from ..models.labels import printable, short_name
from ..results.files import RESULT_FILE, TRANSFER_FILE, find_saved, is_report, writing_to
from ..results.result import Result
from ..results.transfer import Transfer
from ..run.checkpoint import CHECKPOINT_FILE
from ..store import check_writable
from .groups import Group, Pool, attack_title, comparison, each_result
from .plot import draw_curves, draw_heat_map, draw_objective, draw_success, moments_of

_GALLERY_A_GROUP = 1_000  # images: runs are added whole until a group has this many
_GALLERY_BYTES = 60_000_000
_ALWAYS_EXACT = 50  # a group's first images, if they come in runs no longer than this
_PAIRS_A_RUN, _MOST_PAIRS = 50, 200
_MEDIANS = "The medians are of the photographs that were fooled."

Entry = Result | Transfer | str | os.PathLike[str]


def report(
    runs: Entry | Iterable[Entry], out: str | os.PathLike[str] = "report.html", *, title: str = "Fooling report",
    tables: list[Table] | None = None, overwrite: bool = False,
) -> Path:  # fmt: skip
    """Write one self-contained web page, and return its path.

    Args:
        runs: Results, transfer studies, or folders, which are searched to any depth.
        out: The file, or a folder for report.html.
        title: Its heading.
        tables: In place of the table that pools the runs.
        overwrite: Whether to replace a file that is no report.
    """
    path = checked_report_path(out, overwrite)
    results, studies = _results_and_studies([runs] if isinstance(runs, Result | Transfer | str | os.PathLike) else runs)
    pool = Pool()
    climbs = {}
    left_out = 0
    images: list[dict[str, Any]] = []
    shown: collections.Counter[int] = collections.Counter()
    photographs: list[dict[str, Any]] = []
    for result in each_result(results, untargeted=True) if results else ():
        if result.photographs:
            photographs.append(_photographs_entry(result, sum(len(run["tiles"]) for run in photographs)))
            continue
        number = pool.add(result)
        if number not in climbs and "log_steps" in result.extras:
            climbs[number] = list(moments_of(result, None, None))
        if shown[number] >= _GALLERY_A_GROUP:
            left_out += len(result)
            continue
        shown[number] += len(result)
        images += _gallery_entries(result, number, may_shrink=shown[number] > _ALWAYS_EXACT)
    groups = pool.groups()
    fitting = _thinned(images)
    by_model = collections.defaultdict(list)
    for group in groups:
        by_model[group.model].append((group.attack, group))
    page = render(
        "report.html", title=title, groups=groups, tables=tables or [comparison(groups)], settings=_settings(groups),
        curves=[(model, chart(partial(draw_curves, lines), model)) for model, lines in by_model.items()],
        success=groups and chart(partial(draw_success, [(group.title, *group.success_curve()) for group in groups])),
        objectives=[(g.title, chart(partial(draw_objective, [(g.title, g)]))) for g in groups if g.has_objective],
        heat_maps=[(group.title, chart(partial(draw_heat_map, group))) for group in groups],
        climbs=[(groups[number].title, tiles) for number, tiles in climbs.items()],
        images=fitting, left_out=left_out + len(images) - len(fitting),
        photographs=photographs,
        photographs_table=Table("Photographs", [run["row"] for run in photographs], [_MEDIANS]),
        studies=[(study.config["images"], study.heading(), study.tables()) for study in studies],
    )  # fmt: skip
    with writing_to(path.parent):
        path.write_text(page.lstrip(), encoding="utf-8", errors="backslashreplace")
    return path


def checked_report_path(out: str | os.PathLike[str], overwrite: bool) -> Path:
    """An earlier report can be made again, so only another kind of file is protected."""
    path = Path(out).expanduser()
    path = path / "report.html" if path.is_dir() or not (path.suffix or path.exists()) else path
    if path.suffix.lower() not in (".html", ".htm"):
        raise SpoofError(f"the report is a web page, so its name must end in .html, not {path.name}")
    check_writable(path.parent)
    if path.is_file() and not (overwrite or is_report(path)):
        raise SpoofError(f"{path} exists, and is not a report: choose another file, or ask to overwrite it")
    return path


def _results_and_studies(entries: Iterable[Entry]) -> tuple[list[Any], list[Transfer]]:
    results: list[Any] = []
    studies: list[Transfer] = []
    for entry in entries:
        if isinstance(entry, str | os.PathLike):
            saved = find_saved(entry, RESULT_FILE)
            transfers = find_saved(entry, TRANSFER_FILE)
            finished = {file.parent for file in (*saved, *transfers)}
            for folder in sorted({file.parent for file in find_saved(entry, CHECKPOINT_FILE)} - finished):
                logger.warning("Left out %s, which is unfinished: its own command resumes it.", folder)
            if not finished:
                raise SpoofError(f"there is no saved result or transfer study in or under {entry}")
            results += saved
            studies += map(Transfer.load, transfers)
        elif isinstance(entry, Transfer):
            studies.append(entry)
        else:
            results.append(entry)
    if not results and not studies:
        raise SpoofError("no run was given")
    return results, studies


def _photographs_entry(result: Result, pairs_so_far: int) -> dict[str, Any]:
    assert result.photographs
    row = {
        "model": result.config["model"]["name"],
        "attack": attack_title(result.config),
        "seed": str(result.config["seed"]),
    }
    return {
        "title": "{attack} on {model}, seed {seed}".format_map(row),
        "row": row | result.photographs.metrics(),
        "tiles": result.tiles(min(_PAIRS_A_RUN, _MOST_PAIRS - pairs_so_far)),
    }


def _gallery_entries(result: Result, group: int, may_shrink: bool) -> Iterator[dict[str, Any]]:
    for image, row in zip(result.images, result.rows(), strict=True):
        yield {name: row[name] for name in ("target", "success", "no_signal", "pcr")} | {
            "group": group,
            "seed": str(result.config["seed"]),  # it may not fit a JavaScript number
            "name": short_name(row["name"]),
            "synonyms": row["name"],
            "confidence": None if math.isnan(row["confidence"]) else row["confidence"],
            "predicted": short_name(result.labels[row["predicted"]]) if row["predicted"] >= 0 else "unknown",
            "first": row["first_success"] if row["first_success"] >= 0 else None,
            "address": image_address(image, may_shrink),
        }


def _thinned(images: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """If they would make the page too large, those of every n-th class, so that groups can still be compared."""
    stride = math.ceil(sum(len(image["address"]) for image in images) / _GALLERY_BYTES) or 1
    classes = set(sorted({image["target"] for image in images})[::stride])
    return [image for image in images if image["target"] in classes]


def _settings(groups: list[Group]) -> list[str]:
    models = [summarise_model(group.config["model"]) for group in groups]
    paths = [
        f"{group.title}: {run.config['backend']} {run.config['precision']} on {run.config['hardware']}"
        for group in groups
        for run in group.runs
    ]
    return list(dict.fromkeys(models + paths))


def chart(draw: Callable[[Axes], Figure], title: str | None = None) -> str:
    """As SVG with real text, so that the browser's fonts serve names in any script."""
    file = io.BytesIO()
    ax = Figure((4.8, 3.3), layout="constrained").add_subplot()
    with rc_context({"svg.fonttype": "none", "text.usetex": False}), warnings.catch_warnings(action="ignore"):
        if title:
            ax.set_title(printable(title), fontsize="medium", parse_math=False)
        draw(ax).savefig(file, format="svg", metadata={"Date": None})
    return data_address(file.getvalue(), "svg+xml")
