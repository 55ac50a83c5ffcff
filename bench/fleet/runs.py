"""The runs that the agents replay: generated, or read from a folder of recorded ones."""

import json
import math
from pathlib import Path
from random import Random
from typing import NamedTuple

from bench.process import Failure

_LONGEST_PROMPT = 250_000


class Step(NamedTuple):
    """One turn of a run. Its sizes are in tokens."""

    prompt: int
    kept: int
    """How much of the prompt the one before it shared."""
    output: int
    pause: float
    """The seconds before it."""
    calls: int
    """1 if it ended on a tool call."""


type Run = list[Step]


def generated(rng: Random, count: int = 600) -> list[Run]:
    """Runs whose sizes and pauses are log-normal, with about the medians and spreads of recorded coding agents."""
    return [_run(rng) for _ in range(count)]


def _run(rng: Random) -> Run:
    def around(median: float, sigma: float) -> int:
        return math.ceil(rng.lognormvariate(math.log(median), sigma))

    is_resumed = rng.random() < 0.4
    prompt, kept, pause, run = max(around(85_000, 0.4) if is_resumed else around(19_000, 0.2), 8000), 0, 0, []
    for _ in range(around(45, 0.9)):
        output, calls = min(around(250, 0.9), 8000), int(rng.random() < 0.85)
        run.append(Step(min(prompt, _LONGEST_PROMPT), kept, output, pause, calls))
        pause = around(9, 1.2) if calls else around(120, 1.7)
        kept, prompt = prompt, prompt + output + around(350, 1.3)
        if prompt > _LONGEST_PROMPT:
            break
    return run


def recorded(folder: Path) -> list[Run]:
    """Each `.json` file of the folder holds a list of runs, and each run a list of `Step`s as arrays."""
    try:
        files = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
        runs = [[Step(*step) for step in run] for file in files for run in file]
    except (ValueError, TypeError) as error:
        raise Failure(f"{folder} has a .json file that is no list of runs: {error}") from None
    if not runs:
        raise Failure(f"{folder} has no runs")
    return runs
