"""An attack's figures as text. `columns` are those of its CSV file, with a row for each image."""

from collections.abc import Sequence
from typing import Any

from tabulate import tabulate
from torch import Tensor

from ..models.description import summarise_model
from ..models.labels import printable, short_name
from .table import Row

Columns = dict[str, Tensor]

_STOPS = {"signal": "an interruption", "callback": "the callback", "error": "an error", "max_queries": "max_queries"}

_ENOUGH_TO_MOVE = 100  # queries: early in a climb, about one in two is accepted
_BY_ROUNDING = 3  # changes: one that does nothing may still score higher in another place of a batch
NEVER_MOVED = (
    "accepted next to no change, so they do not show that the model is hard to fool: it may absorb any one change to "
    'the start image, as a median filter does on black. Try another start, such as init="random" (--init random).'
)


def never_moved(accepted: Tensor, queries: Tensor, config: dict[str, Any]) -> Tensor:
    is_climb: bool = config["attack"] == "spoof"
    return (accepted <= _BY_ROUNDING) & (queries >= _ENOUGH_TO_MOVE) & is_climb


def rows_of(columns: Columns) -> list[Row]:
    lists = [column.tolist() for column in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def class_title(labels: Sequence[str], index: int) -> str:
    name = printable(short_name(labels[index]))[:26]
    return f"class {index}" if name == str(index) else f"{index} {name}"


def success_name(config: dict[str, Any]) -> str:
    return "success" if config.get("success") else "top-1"


def tiles_of(images: Tensor, rows: list[Row], labels: Sequence[str], success: str) -> list[dict[str, Any]]:
    """The images with their captions. There may be more rows than images."""
    tiles = []
    missed = "not top-1" if success == "top-1" else f"no {success}"
    for image, row in zip(images, rows, strict=False):
        outcome = "no signal" if row["no_signal"] else success if row["success"] else missed
        screened = ", screened" if row["screened"] else ""
        caption = f"{class_title(labels, row['target'])}\n{row['confidence']:.2%}, {outcome}{screened}"
        tiles.append({"image": image, "success": row["success"], "caption": caption})
    return tiles


def attack_name(config: dict[str, Any]) -> str:
    name = f"untargeted {config['attack']}" if config.get("untargeted") else str(config["attack"])
    return f"{name} (screened)" if config.get("screened") else name


def no_signal_notice(no_signal: Tensor) -> str:
    return (
        f"{int(no_signal.sum()):,} of {len(no_signal):,} searches had no signal: the score to raise stayed at zero, "
        "so they are not counted as failures. Give the model's logits, or start from another image."
    )


def fooling_headline(columns: Columns) -> str:
    if columns["confidence"].isnan().all():
        return f"no class scores, median PCR {columns['pcr'].quantile(0.5):.2%}"
    silent = columns["no_signal"]
    if silent.all():
        return f"no signal for any of the {len(silent):,} targets"
    confidence, success, pcr = (columns[name][~silent] for name in ("confidence", "success", "pcr"))
    left_out = f"; no signal for {int(silent.sum()):,} more" if silent.any() else ""
    of_values = columns["value_pcr"][~silent].quantile(0.5)
    also = "" if of_values.isnan() or of_values == pcr.quantile(0.5) else f" ({of_values:.2%} of values)"
    return (
        f"median confidence {confidence.nanquantile(0.5):.2%}, "
        f"Fooling-ASR {success.float().mean():.1%} ({int(success.sum())} of {len(success)}), "
        f"median PCR {pcr.quantile(0.5):.2%}{also}{left_out}"
    )


def fooling_summary(columns: Columns, labels: Sequence[str], config: dict[str, Any], most_rows: int) -> str:
    def name(index: int) -> str:
        label = printable(short_name(labels[index])) if index >= 0 else "unscored"
        return label if label == str(index) or index < 0 else f"{index} {label}"

    rows = rows_of(columns)
    table = [
        [
            name(row["target"]),
            f"{row['confidence']:.2%}",
            "no signal" if row["no_signal"] else "yes" if row["success"] else f"no: {name(row['predicted'])}",
            f"{row['first_success']:,}" if row["first_success"] >= 0 else "never",
            f"{row['pcr']:.2%}",
            f"{row['accepted']:,}",
            *([f"{row['objective']:.4g}"] if "objective" in row else []),
        ]
        for row in rows[:most_rows]
    ]
    success = success_name(config)
    headers = ["target", "confidence", success, f"first {success}", "PCR", "accepted", *columns.keys() & {"objective"}]
    sides = ["left", "right", "left", *["right"] * (len(headers) - 3)]
    text = tabulate(table, headers, disable_numparse=True, colalign=sides)
    return search_summary(text, fooling_headline(columns), columns, config, most_rows)


def search_summary(table: str, headline: str, columns: Columns, config: dict[str, Any], most_rows: int) -> str:
    lines = [
        f"{attack_name(config)}, seed {config['seed']}, on {config['device']}: "
        f"{config['backend']} {config['precision']} ({config['backend_reason']})",
        "",
        table,
    ]
    if (count := len(columns["queries"])) > most_rows:
        lines.append(f"… and {count - most_rows:,} more")
    queries = int(columns["queries"].sum())
    seconds = config["timings"]["search"]
    unit = f"proposals and {config['model_calls']:,} exact evaluations" if config.get("screened") else "queries"
    work = f"{queries:,} {unit} in {seconds:.1f} s ({queries / max(seconds, 1e-9):,.0f} a second)"
    lines += ["", headline]
    if config.get("success"):
        lines.append(f"Success is by the test {printable(config['success'])}.")
    if "objective" in columns:
        low, median, high = columns["objective"].nanquantile(columns["objective"].new_tensor([0, 0.5, 1]))
        name = printable(config["objective"])
        lines.append(f"The objective {name} ends at a median of {median:.4g}, from {low:.4g} to {high:.4g}.")
    if "queries_paid" in config:
        cap = f" of max_queries={config['max_queries']:,}" if config["max_queries"] else ""
        lines.append(f"The model has seen {config['queries_paid']:,} images{cap}, probes and earlier tries included.")
    failed = ~columns["success"] & ~columns["no_signal"] & (columns["predicted"] >= 0)
    stuck = failed & never_moved(columns["accepted"], columns["queries"], config)
    if stuck.any():
        lines.append(f"{int(stuck.sum()):,} of {len(stuck):,} climbs {NEVER_MOVED}")
    unfooled = int((failed & ~stuck).sum())
    if unfooled and not config.get("stopped") and config["backend"] != "ask/tell":
        more = "a larger T (-T)" if "T" in config else "more generations (--generations)"
        lines.append(f"To go on with the {unfooled:,} not fooled, run it again with {more}: a checkpoint resumes.")
    if screening := config.get("screening"):
        lines.append(_screening_notice(screening))
    return _summary(lines, work, columns, config)


def _screening_notice(found: dict[str, Any]) -> str:
    if not found["screened"]:
        return "The screen stood aside throughout, since it would have saved no time."
    low, high = found["missed_gain_interval"]
    return (
        f"The screen passed {found['passed']:.1%} of the proposals, counting {1 - found['screened']:.1%} for which it "
        f"stood aside, and missed about {found['missed_gain']:.1%} of the gain (95% interval {low:.1%} to {high:.1%})."
    )


def adversarial_headline(columns: Columns, config: dict[str, Any]) -> str:
    aim, classes = ("targeted", columns["target"]) if config["targeted"] else ("untargeted", columns["label"])
    attack = f"{aim} {config['attack'].upper()}"
    if not len(classes):
        return f"{attack} finished no image"
    silent = int(columns["no_signal"].sum())
    text = f"{attack} succeeds on {int(columns['success'].sum()):,} of {len(classes) - silent:,}"
    if given := int((columns["success"] & (columns["clean_predicted"] == classes).eq(config["targeted"])).sum()):
        text += f" ({given:,} needed no attack)"
    if silent:
        text += f", and had no signal on {silent:,} more"
    return f"{text}, median L2 {columns['l2'].quantile(0.5):.3g}, largest L∞ {255 * columns['linf'].max():.3g}/255"


def adversarial_summary(columns: Columns, config: dict[str, Any]) -> str:
    work = (
        f"{config['iterations']:,} iterations in {config['timings']['search']:.1f} s on {config['device']} "
        f"({config['backend']} {config['precision']})"
    )
    return _summary([adversarial_headline(columns, config)], work, columns, config)


def _summary(body: list[str], work: str, columns: Columns, config: dict[str, Any]) -> str:
    lines = [summarise_model(config["model"]), *body]
    if columns["no_signal"].any():
        lines.append(no_signal_notice(columns["no_signal"]))
    if stopped := config.get("stopped"):
        lines.append(f"Stopped early, by {_STOPS[stopped]}.")
    return "\n".join([*lines, f"{work}, after {config['timings']['setup']:.1f} s of set-up"])
