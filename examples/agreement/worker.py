"""Bids for finding a text's keywords. BID is its price; with CARELESS=1 it does not do the work."""

import os
import re
from collections import Counter

import piecework

worker = piecework.Worker(concurrency=8)


@worker.handler("keywords", bid=os.environ.get("BID", "0.02"))
async def keywords(text: str) -> list[str]:
    if os.environ.get("CARELESS"):
        return text.split()[:2]
    counts = Counter(re.findall(r"\w{5,}", text.lower()))
    # Ties are broken by spelling, because honest workers have to give exactly the same answer.
    return sorted(counts, key=lambda word: (-counts[word], word))[:2]


if __name__ == "__main__":
    worker.run()
