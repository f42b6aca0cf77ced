"""What a contest shows: its tables, its goals and its plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib import pyplot, ticker

from benchmarks.contest import KINDS, OURS, Entry
from benchmarks.running import print_table

FORMATS = {"gguf": "GGUF", "onnx": "ONNX", "openvino": "OpenVINO"}
LEAST_SPEED = 0.9
# For the plot: a maker and its calibration text, and their label, colour and marker.
SERIES = {
    (OURS, "wikipedia"): ("Quantkiln", "#c2410c", "o"),
    (OURS, "own"): ("Quantkiln, given no text", "#f59e0b", "D"),
    ("llama.cpp", None): ("llama.cpp", "#1d4ed8", "s"),
    ("AutoRound", None): ("AutoRound", "#047857", "^"),
    ("genai builder", None): ("onnxruntime-genai", "#6d28d9", "s"),
    ("NNCF", None): ("NNCF", "#374151", "s"),
}


@dataclass(frozen=True)
class Match:
    """Our two files of one size, and the vendor's that are no larger."""

    same_text: Entry
    own_text: Entry
    vendors: Sequence[Entry]
    speeds: dict[str, float]
    most_shares: tuple[float, float]

    def share(self, ours: Entry, kind: str) -> float:
        return ours["klds"][kind] / min(entry["klds"][kind] for entry in self.vendors)


def best(entries: Sequence[Entry]) -> Entry:
    return min(entries, key=lambda entry: entry["kld"])


def print_files(entries: Sequence[Entry]) -> None:
    def row(e: Entry) -> list[str]:
        klds = [f"{e['klds'][kind]:.4f}" if kind in e["klds"] else "" for kind in KINDS]
        klds[0] += f" ± {e['kld_stderr']:.4f}"
        maker = e["maker"] + (", built-in text" if e.get("text") == "own" else "")
        size, seconds = f"{e['weight_bytes'] / 1e6:.2f}", e["seconds"] and round(e["seconds"])
        return [FORMATS[e["format"]], maker, e["settings"], size, *klds, seconds or ""]

    ordered = sorted(entries, key=lambda e: (e["format"], e["maker"] != OURS, e["maker"]))
    headings = ("Format", "Made by", "Settings", "MB", *map(str.title, KINDS), "Seconds")
    print_table(headings, map(row, ordered))


def print_matches(matches: Sequence[Match]) -> dict[str, bool]:
    """Returns the goals."""
    rows = []
    goals: dict[str, bool] = {}
    for match in matches:
        ours, (most_same, most_own) = match.same_text, match.most_shares
        name = f"{FORMATS[ours['format']]}, {ours['weight_bytes'] / 1e6:.1f} MB"
        same, own = match.share(ours, "wikipedia"), [match.share(match.own_text, k) for k in KINDS]
        mine = min(match.speeds[entry["name"]] for entry in (ours, match.own_text))
        theirs, usual = (match.speeds[e["name"]] for e in (best(match.vendors), match.vendors[0]))
        shares = (f"{share:.2f}" for share in (same, *own))
        rows.append([name, *shares, f"{mine / theirs:.2f}", f"{mine / usual:.2f}"])
        goals |= {
            f"{name}: same text, {same:.3f} ≤ {most_same}": same <= most_same,
            f"{name}: built-in text, {max(own):.3f} ≤ {most_own}": max(own) <= most_own,
            f"{name}: decoding, {mine / theirs:.2f} ≥ {LEAST_SPEED}": mine >= LEAST_SPEED * theirs,
        }
    kinds = (f"Built-in text: {kind}" for kind in KINDS)
    print_table(("Size", "Same text", *kinds, "Speed to the best", "Speed to the usual"), rows)
    return goals


def plot(entries: Sequence[Entry], title: str, path: Path) -> None:
    kinds = [kind for kind in FORMATS if any(entry["format"] == kind for entry in entries)]
    size = (3 + 2.6 * len(kinds), 3.6)
    figure, axes = pyplot.subplots(
        1, len(kinds), figsize=size, sharex=True, sharey=True, squeeze=False, layout="constrained"
    )
    for kind, panel in zip(kinds, axes[0], strict=True):
        for key, (label, colour, marker) in SERIES.items():
            points = sorted(
                (e["weight_bytes"] / 1e6, e["kld"])
                for e in entries
                if (e["format"], e["maker"], e.get("text")) == (kind, *key)
            )
            if points:
                line = "-" if key[0] == OURS else ""
                panel.plot(*zip(*points, strict=True), line + marker, color=colour, label=label)
        panel.set(title=FORMATS[kind], xlabel="MB", yscale="log")
        panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_locator(ticker.NullLocator())
        panel.grid(alpha=0.25)
    axes[0, 0].set_ylabel("KLD on Wikipedia (lower is better)")
    marks = {line.get_label(): line for panel in axes[0] for line in panel.get_lines()}
    figure.legend(marks.values(), marks, loc="outside right center", fontsize="small")
    figure.suptitle(title)
    figure.savefig(path, dpi=130)
