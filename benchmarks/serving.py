"""The server's speed beside the bare engine's, and its behaviour under load.

python -m benchmarks.serving
"""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import psutil

from benchmarks.decoding import vendors_loop
from benchmarks.running import WORK, build, conclude, print_table, private_bytes
from fixtures.planting import FOUR_BIT_TYPES
from fixtures.sources import SMALL_MODEL

FOLDER = WORK / "serving" / "built"
ROUNDS, TOKENS, LEAST_SPEED = 21, 48, 0.9
STORY = "Once upon a time there was a lighthouse keeper who"
REQUESTS, CLIENTS, QUEUE, MOST_GROWTH = 200, 16, 12, 1.02


@contextmanager
def served(path: Path) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = (sys.executable, "-m", "quantkiln", "serve", path, "--port=0", f"--queue={QUEUE}")
    with psutil.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            with httpx.Client(base_url=url, timeout=300) as client:
                yield client, server
        finally:
            server.terminate()


def events(response: httpx.Response) -> Iterator[dict]:
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def speeds(client: httpx.Client, path: Path) -> list[float]:
    """The bare engine's greedy tokens per second, and the server's shares: greedy and sampling."""
    text, decode_speed = vendors_loop(path, 4096)

    def streamed(temperature: float) -> float:
        body = {"prompt": STORY, "max_tokens": TOKENS, "temperature": temperature, "stream": True}
        body["stream_options"] = {"include_usage": True}
        with client.stream("POST", "completions", json=body) as response:
            (first, _), *_, (last, end) = ((time.perf_counter(), e) for e in events(response))
        # The first chunk is the first token.
        return (end["usage"]["completion_tokens"] - 1) / (last - first)

    def bare() -> float:
        """A mean, as the server's is, and without the prompt's time."""
        times = [time.perf_counter()]
        for count in (3, TOKENS + 2):
            decode_speed(prompt, count)
            times.append(time.perf_counter())
        return (TOKENS - 1) / (times[2] - 2 * times[1] + times[0])

    prompt = text.encode(STORY)
    ways, rounds, draw = (bare, partial(streamed, 0), partial(streamed, 1)), [], random.Random(0)
    for _ in range(ROUNDS):
        found = {}
        for index in draw.sample(range(len(ways)), len(ways)):
            time.sleep(0.3)  # the other engine's threads spin for a while
            found[index] = ways[index]()
        rounds.append([found[0], found[1] / found[0], found[2] / found[0]])
    return list(map(median, zip(*rounds, strict=True)))


def question(index: int) -> dict:
    """One for each client, with a seed, so that its answer is known."""
    message = {"role": "user", "content": f"Write a sentence about the number {index % CLIENTS}."}
    return {"messages": [message], "seed": index % CLIENTS, "max_tokens": 16}


def answer(client: httpx.Client, body: dict, stream: bool) -> str | int:
    with client.stream("POST", "chat/completions", json=body | {"stream": stream}) as response:
        if response.is_error:
            return response.status_code
        if stream:
            return "".join(e["choices"][0]["delta"].get("content", "") for e in events(response))
        return json.loads(response.read())["choices"][0]["message"]["content"]


def under_load(client: httpx.Client, server: psutil.Process) -> tuple[Counter, list[int]]:
    """What became of the requests in two waves, and the memory after each."""
    expected = [answer(client, question(index), False) for index in range(CLIENTS)]
    assert len(set(expected)) == CLIENTS

    def one(index: int) -> str:
        if index % 10 == 0:
            return f"malformed, {client.post('chat/completions', content='{').status_code}"
        if index % 10 == 1:
            body = question(index) | {"stream": True, "max_tokens": 2000}
            with client.stream("POST", "chat/completions", json=body) as response:
                with suppress(StopIteration):
                    next(chunks := events(response)), next(chunks)
                return "dropped"
        found = answer(client, question(index), stream=index % 3 == 0)
        if found == 429:
            time.sleep(1)  # as Retry-After asks
            return "429"
        return "own answer" if found == expected[index % CLIENTS] else "WRONG"

    outcomes, memory = Counter[str](), []
    for _ in range(2):
        with ThreadPoolExecutor(CLIENTS) as pool:
            outcomes.update(pool.map(one, range(REQUESTS)))
        memory.append(private_bytes(server))
    return outcomes, memory


def main() -> None:
    targets = {
        kind: {"format": kind, "type": t, "method": "rtn"} for kind, t in FOUR_BIT_TYPES.items()
    }
    build(FOLDER, {"source": SMALL_MODEL, "targets": targets}, "--no-validate")
    rows, goals = [], {}
    for kind in FOUR_BIT_TYPES:
        with served(FOLDER / kind) as (client, server):
            bare, *shares = speeds(client, FOLDER / kind)
            outcomes, (first, second) = under_load(client, server)
        counts = "; ".join(f"{name}: {count}" for name, count in sorted(outcomes.items()))
        memory = f"{first / 1e6:.0f}, {second / 1e6:.0f}"
        rows.append((kind, f"{bare:.0f}", *(f"{share:.2f}" for share in shares), counts, memory))
        goals[f"{kind}: decoding ≥ {LEAST_SPEED}"] = min(shares) >= LEAST_SPEED
        goals[f"{kind}: answers"] = set(outcomes) <= {
            "own answer",
            "429",
            "dropped",
            "malformed, 400",
        }
        goals[f"{kind}: flat memory"] = second <= MOST_GROWTH * first
    print_table(("Format", "Bare tokens/s", "Greedy", "Sampling", "Requests", "MB"), rows)
    conclude(goals)


if __name__ == "__main__":
    main()
