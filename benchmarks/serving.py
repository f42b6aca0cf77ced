"""This benchmark compares the server's speed with the bare engine's, and tests it under load.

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
from fixtures.faults import FOUR_BIT_TYPES
from fixtures.sources import SMALL_MODEL

FOLDER = WORK / "serving" / "built"
ROUNDS, TOKENS = 21, 48
MIN_SPEED_RATIO = 0.9
STORY = "Once upon a time there was a lighthouse keeper who"
REQUESTS, CLIENTS, QUEUE = 200, 16, 12
MAX_MEMORY_GROWTH = 1.02
GOOD_OUTCOMES = {"own answer", "429", "dropped", "malformed, 400"}


@contextmanager
def run_server(path: Path) -> Iterator[tuple[httpx.Client, psutil.Process]]:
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


def measure_speeds(client: httpx.Client, path: Path) -> list[float]:
    """Return the bare engine's tokens per second, and the server's greedy and sampling ratios."""
    tokenizer, decode_speed = vendors_loop(path, 4096)

    def streamed(temperature: float) -> float:
        body = {"prompt": STORY, "max_tokens": TOKENS, "temperature": temperature, "stream": True}
        body["stream_options"] = {"include_usage": True}
        with client.stream("POST", "completions", json=body) as response:
            (first, _), *_, (last, end) = ((time.perf_counter(), e) for e in events(response))
        # The first chunk is the first token.
        return (end["usage"]["completion_tokens"] - 1) / (last - first)

    def bare() -> float:
        """Return the mean speed, as for the server. Subtracting two runs cancels the prefill."""
        times = [time.perf_counter()]
        for count in (3, TOKENS + 2):
            decode_speed(prompt, count)
            times.append(time.perf_counter())
        return (TOKENS - 1) / (times[2] - 2 * times[1] + times[0])

    prompt = tokenizer.encode(STORY)
    measures = (bare, partial(streamed, 0), partial(streamed, 1))
    rounds, rng = [], random.Random(0)
    for _ in range(ROUNDS):
        speed = {}
        for index in rng.sample(range(len(measures)), len(measures)):
            time.sleep(0.3)  # the other engine's threads spin for a while
            speed[index] = measures[index]()
        rounds.append([speed[0], speed[1] / speed[0], speed[2] / speed[0]])
    return list(map(median, zip(*rounds, strict=True)))


def chat_request(index: int) -> dict:
    """Return one of `CLIENTS` requests. Each has a seed, so that its answer is known."""
    message = {"role": "user", "content": f"Write a sentence about the number {index % CLIENTS}."}
    return {"messages": [message], "seed": index % CLIENTS, "max_tokens": 16}


def complete(client: httpx.Client, body: dict, stream: bool) -> str | int:
    with client.stream("POST", "chat/completions", json=body | {"stream": stream}) as response:
        if response.is_error:
            return response.status_code
        if stream:
            return "".join(e["choices"][0]["delta"].get("content", "") for e in events(response))
        return json.loads(response.read())["choices"][0]["message"]["content"]


def run_load_test(client: httpx.Client, server: psutil.Process) -> tuple[Counter, list[int]]:
    """Send two waves of requests. Return their outcomes, and the server's memory after each."""
    expected = [complete(client, chat_request(index), False) for index in range(CLIENTS)]
    assert len(set(expected)) == CLIENTS

    def send_one(index: int) -> str:
        if index % 10 == 0:
            return f"malformed, {client.post('chat/completions', content='{').status_code}"
        if index % 10 == 1:
            body = chat_request(index) | {"stream": True, "max_tokens": 2000}
            with client.stream("POST", "chat/completions", json=body) as response:
                with suppress(StopIteration):
                    next(chunks := events(response)), next(chunks)
                return "dropped"
        result = complete(client, chat_request(index), stream=index % 3 == 0)
        if result == 429:
            time.sleep(1)  # as Retry-After asks
            return "429"
        return "own answer" if result == expected[index % CLIENTS] else "WRONG"

    outcomes, memory = Counter[str](), []
    for _ in range(2):
        with ThreadPoolExecutor(CLIENTS) as pool:
            outcomes.update(pool.map(send_one, range(REQUESTS)))
        memory.append(private_bytes(server))
    return outcomes, memory


def main() -> None:
    targets = {f: {"format": f, "type": t, "method": "rtn"} for f, t in FOUR_BIT_TYPES.items()}
    build(FOLDER, {"source": SMALL_MODEL, "targets": targets}, "--no-validate")
    rows, goals = [], {}
    for name in FOUR_BIT_TYPES:
        with run_server(FOLDER / name) as (client, server):
            bare, *ratios = measure_speeds(client, FOLDER / name)
            outcomes, (first, second) = run_load_test(client, server)
        counts = "; ".join(f"{outcome}: {count}" for outcome, count in sorted(outcomes.items()))
        memory = f"{first / 1e6:.0f}, {second / 1e6:.0f}"
        rows.append((name, f"{bare:.0f}", *(f"{ratio:.2f}" for ratio in ratios), counts, memory))
        goals[f"{name}: decoding ≥ {MIN_SPEED_RATIO}"] = min(ratios) >= MIN_SPEED_RATIO
        goals[f"{name}: answers"] = set(outcomes) <= GOOD_OUTCOMES
        goals[f"{name}: flat memory"] = second <= MAX_MEMORY_GROWTH * first
    print_table(("Format", "Bare tokens/s", "Greedy", "Sampling", "Requests", "MB"), rows)
    conclude(goals)


if __name__ == "__main__":
    main()
