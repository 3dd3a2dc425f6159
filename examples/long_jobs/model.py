"""A toy language detector that scores runs of three letters. Run this file to train it on samples/."""

import json
import math
import sys
from collections import Counter
from pathlib import Path

# For each language, how much more likely each run of letters is than one that its sample lacks.
Model = dict[str, dict[str, float]]


def trigrams(text: str) -> list[str]:
    padded = f" {text.lower().strip()} "
    return [padded[at : at + 3] for at in range(len(padded) - 2)]


def train(samples: Path) -> Model:
    model = {}
    for path in sorted(samples.glob("*.txt")):
        counts = Counter(trigrams(" ".join(path.read_text(encoding="utf-8").split())))
        total = counts.total()
        model[path.stem] = {run: math.log1p(1000 * count / total) for run, count in counts.items()}
    return model


def language_of(model: Model, line: str) -> str:
    runs = trigrams(line)
    return max(model, key=lambda language: sum(model[language].get(run, 0) for run in runs))


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(train(Path(__file__).parent / "samples")))
