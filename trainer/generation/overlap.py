"""`bleu` and `chrf`: how much written answers overlap the data's, from 0 to 100, by sacrebleu."""

import re
from collections.abc import Sequence
from itertools import zip_longest

from trainer.tasks.token_task import BLEU

References = Sequence[Sequence[str]]
"""For each answer, all the right ones."""

_HAN = re.compile("[\u3400-\u9fff]")
# Kana, Thai, Lao, Burmese and Khmer.
_UNSPACED = re.compile("[\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")


def tokenization(references: References) -> str:
    """Name sacrebleu's tokenizer. Its usual one would take a Chinese sentence for a word."""
    text = "".join(each for several in references for each in several)
    han, others = len(_HAN.findall(text)), len(_UNSPACED.findall(text))
    if 2 * (han + others) <= sum(map(str.isalpha, text)):
        return "13a"
    return "zh" if han > 9 * others else "char"


def overlap(metric: str, answers: Sequence[str], references: References) -> float:
    """Compute `bleu` or `chrf` over all the answers together."""
    import sacrebleu

    # `force` only silences a warning about text that looks tokenized.
    scorer = (
        sacrebleu.BLEU(tokenize=tokenization(references), force=True)
        if metric == BLEU
        else sacrebleu.CHRF()
    )
    streams = [list(stream) for stream in zip_longest(*references)]
    return float(scorer.corpus_score(list(answers), streams).score)
