"""The table of results, for the terminal and for the page."""

from typing import Any

from plumbing.scoring import kind_of

LABELS = {"error": "error %", "similarity": "similarity", "p835": "DNSMOS P.835", "p808": "DNSMOS P.808"}
ROLES = {True: "trained on", False: "independent", None: "no training on record"}


def label(key: str) -> str:
    return LABELS.get(kind_of(key), key)


def gain(key: str, change: float) -> float:
    """Above 0 if the change is for the better."""
    return -change if kind_of(key) == "error" else change


def number(key: str, value: float | None, sign: str = "") -> str:
    if value is None:
        return "none"
    return f"{100 * value:{sign}.2f}" if kind_of(key) == "error" else f"{value:{sign}.3f}"


def verdict(key: str, interval: list[float] | None) -> str:
    if interval and all(gain(key, end) > 0 for end in interval):
        return "better"
    if interval and all(gain(key, end) < 0 for end in interval):
        return "worse"
    return "no clear change"


def cells(*summaries: dict[str, Any]) -> list[dict[str, str]]:
    """A row for each metric and model. Judges of one kind stand together."""
    kinds = [kind_of(key) for key in summaries[0]["metrics"]]
    rows = []
    for key in sorted(summaries[0]["metrics"], key=lambda key: kinds.index(kind_of(key))):
        for summary in summaries:
            metric, row = summary["metrics"][key], {"metric": label(key)}
            if "rows" in metric:
                row["metric"] += f" ({metric['rows']} of {summary['rows']} rows)"
            if len(summaries) > 1:
                row["model"] = summary["model"]
            if "baseline" in metric:
                row["before"] = number(key, metric["baseline"])
                row["after"] = number(key, metric["mean"])
                row["difference"] = number(key, metric["difference"], "+")
                row["95% interval"] = " to ".join(number(key, end, "+") for end in metric["interval"] or [None])
                row["verdict"] = verdict(key, metric["interval"])
            else:
                row["mean"] = number(key, metric["mean"])
            row["scored by"] = f"{metric['model']} ({ROLES[metric['trained_on']]})"
            rows.append(row)
    return rows


def table(*summaries: dict[str, Any]) -> str:
    rows = cells(*summaries)
    rows.insert(0, {column: column for column in rows[0]})
    widths = {column: max(len(row[column]) for row in rows) for column in rows[0]}
    lines = ["  ".join(cell.ljust(widths[column]) for column, cell in row.items()) for row in rows]
    return "\n".join(line.rstrip() for line in lines)
