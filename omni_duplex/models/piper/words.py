"""Which of a sentence's phonemes belong to which of its words."""

from difflib import SequenceMatcher
from itertools import accumulate, pairwise

import numpy as np

_PAUSES = frozenset(" .,;:!?")


def word_spans(sentence: list[str], words: list[list[str]]) -> list[tuple[int, int]]:
    """For each word's phonemes, as said alone, its range in the sentence's.

    Counting spaces will not do: a sentence fuses "of the" and spells "1932" as several words.
    """
    alone = [phoneme for word in words for phoneme in (*word, " ")]
    matches = SequenceMatcher(None, alone, sentence, autojunk=False).get_matching_blocks()
    anchors = {0: 0, len(alone): len(sentence)}
    for in_alone, in_sentence, size in matches:
        anchors.update({in_alone + step: in_sentence + step for step in range(size)})
    edges = list(accumulate((len(word) + 1 for word in words), initial=0))
    known = sorted(anchors)
    cuts = np.interp(edges, known, [anchors[each] for each in known]).round().astype(int).tolist()
    spans = []
    for start, end in pairwise(cuts):
        while end > start and sentence[end - 1] in _PAUSES:
            end -= 1
        spans.append((start, end))
    return spans
