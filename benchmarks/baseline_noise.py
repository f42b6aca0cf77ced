"""Measure how often `--baseline` fails a build that is as good as the baseline.

python -m benchmarks.baseline_noise TEXTS

Each build of SmolLM2-135M calibrates on another part of one text, so that its quantization errors
are unrelated to the others', as they are between two kinds of CPU. Every build is then compared
with every other, and so is one by `rtn`.
"""

import sys
from itertools import permutations
from math import log
from pathlib import Path
from statistics import NormalDist, stdev

from benchmarks.running import WORK, build, conclude, print_table
from fixtures.sources import SMALL_MODEL
from pipelines.store.manifest import Scores
from pipelines.validation.baseline import allowed_rise

FOLDER = WORK / "baseline-noise"
BUILDS, SAMPLES, CHARACTERS = 8, 8, 40_000


def build_and_score(name: str, method: str, text: str) -> Scores:
    FOLDER.mkdir(parents=True, exist_ok=True)
    path = (FOLDER / f"{name}.txt").resolve()
    path.write_bytes(text.encode())
    recipe = {
        "source": SMALL_MODEL,
        "calibration": {"text": str(path), "samples": SAMPLES},
        "targets": {"t": {"format": "gguf", "type": "Q4_0", "method": method}},
    }
    return Scores(**build(FOLDER / name, recipe)[0]["t"])


def rise_and_limit(current: Scores, baseline: Scores) -> tuple[float, float]:
    """Return the KLD's rise and its allowed rise, as fractions of the baseline's KLD."""
    assert current.kld and baseline.kld
    return current.kld / baseline.kld - 1, allowed_rise(
        current, baseline, None, searched=False
    ) / baseline.kld


def main(texts: Path) -> None:
    text = (texts / "wikitext-calibration.txt").read_text("utf-8")
    good = [build_and_score(f"gptq-{i}", "gptq", text[i * CHARACTERS :]) for i in range(BUILDS)]
    rtn = build_and_score("rtn", "rtn", text)
    pairs = {
        "Equally good": [rise_and_limit(*pair) for pair in permutations(good, 2)],
        "rtn for gptq": [rise_and_limit(rtn, baseline) for baseline in good],
    }
    rows, failures = [], {}
    for name, results in pairs.items():
        failures[name] = sum(rise > limit for rise, limit in results)
        spans = (f"{min(each):.1%} to {max(each):.1%}" for each in zip(*results, strict=True))
        rows.append((name, f"{failures[name]} of {len(results)}", *spans))
    print_table(("Pairs", "Fail", "Rise", "Limit"), rows)
    # So few builds cannot count one failure in a hundred, so a normal distribution is fitted.
    noise = NormalDist(0, 2**0.5 * stdev(log(each.kld or 0) for each in good))
    limits = [limit for _, limit in pairs["Equally good"]]
    rate = sum(1 - noise.cdf(log(1 + limit)) for limit in limits) / len(limits)
    print(f"\nTwo builds differ by {noise.stdev:.1%}, so about {rate:.2%} of pairs would fail.")
    conclude(
        {
            "Under 1 in 100 equally good builds fail": rate < 0.01 and not failures["Equally good"],
            "rtn in place of gptq always fails": failures["rtn for gptq"] == BUILDS,
        }
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
