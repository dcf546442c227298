"""Finding the passage that a question is about."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence


class Index:
    """Ranks texts by the words that they share with a query. A word counts for more the fewer texts have it."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = texts
        self._holders = defaultdict[str, list[int]](list)
        for number, text in enumerate(texts):
            for word in _words(text):
                self._holders[word].append(number)

    def best_match(self, query: str) -> str:
        scores = Counter({0: 0.0})
        for holders in filter(None, map(self._holders.get, _words(query))):
            scores.update(dict.fromkeys(holders, math.log((1 + len(self._texts)) / len(holders))))
        return self._texts[max(scores, key=scores.__getitem__)]


def _words(text: str) -> list[str]:
    return sorted(set(re.findall(r"\w+", text.casefold())))
