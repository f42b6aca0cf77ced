"""This module prints the tables and goals of the `vendors` benchmark, and draws its plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib import pyplot, ticker

from benchmarks.comparison import KINDS, OURS, Entry
from benchmarks.running import print_table

FORMATS = {"gguf": "GGUF", "onnx": "ONNX", "openvino": "OpenVINO"}
MIN_SPEED = 0.9
# The plot has a label, a colour and a marker for each tool and calibration text.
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
    """This holds our two files of one size, and the vendor's files that are no larger."""

    same_text: Entry  # calibrated on the same text as the vendor's
    own_text: Entry  # calibrated on the built-in text
    vendors: Sequence[Entry]
    speeds: dict[str, float]
    max_ratios: tuple[float, float]  # the goals for our two files

    def ratio(self, ours: Entry, kind: str) -> float:
        """Return our file's KLD on a kind of text, divided by the vendor's lowest."""
        return ours["klds"][kind] / min(entry["klds"][kind] for entry in self.vendors)


def lowest_kld(entries: Sequence[Entry]) -> Entry:
    return min(entries, key=lambda entry: entry["kld"])


def print_files(entries: Sequence[Entry]) -> None:
    def row(e: Entry) -> list[str]:
        klds = [f"{e['klds'][kind]:.4f}" if kind in e["klds"] else "" for kind in KINDS]
        klds[0] += f" ± {e['kld_stderr']:.4f}"
        tool = e["tool"] + (", built-in text" if e.get("text") == "own" else "")
        size = f"{e['weight_bytes'] / 1e6:.2f}"
        seconds = f"{e['seconds']:.0f}" if e["seconds"] else ""
        return [FORMATS[e["format"]], tool, e["settings"], size, *klds, seconds]

    ordered = sorted(entries, key=lambda e: (e["format"], e["tool"] != OURS, e["tool"]))
    headings = ("Format", "PeerFile by", "Settings", "MB", *map(str.title, KINDS), "Seconds")
    print_table(headings, map(row, ordered))


def print_matches(matches: Sequence[Match]) -> dict[str, bool]:
    """Print how our files compare with the vendors', and return the goals."""
    rows = []
    goals: dict[str, bool] = {}
    for match in matches:
        ours, (max_same, max_own) = match.same_text, match.max_ratios
        name = f"{FORMATS[ours['format']]}, {ours['weight_bytes'] / 1e6:.1f} MB"
        same, own = match.ratio(ours, "wikipedia"), [match.ratio(match.own_text, k) for k in KINDS]
        mine = min(match.speeds[entry["name"]] for entry in (ours, match.own_text))
        theirs = match.speeds[lowest_kld(match.vendors)["name"]]
        usual = match.speeds[match.vendors[0]["name"]]
        ratios = (f"{ratio:.2f}" for ratio in (same, *own))
        rows.append([name, *ratios, f"{mine / theirs:.2f}", f"{mine / usual:.2f}"])
        goals |= {
            f"{name}: same text, {same:.3f} ≤ {max_same}": same <= max_same,
            f"{name}: built-in text, {max(own):.3f} ≤ {max_own}": max(own) <= max_own,
            f"{name}: decoding, {mine / theirs:.2f} ≥ {MIN_SPEED}": mine >= MIN_SPEED * theirs,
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
                if (e["format"], e["tool"], e.get("text")) == (kind, *key)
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
    handles = {line.get_label(): line for panel in axes[0] for line in panel.get_lines()}
    figure.legend(handles.values(), handles, loc="outside right center", fontsize="small")
    figure.suptitle(title)
    figure.savefig(path, dpi=130)
