"""`bleu` and `chrf`, beside sacrebleu's and MindSpore's."""

from types import SimpleNamespace

import pytest

from trainer.data.formats.conversations import ChatPrompt, Conversation
from trainer.distributed.group import Group
from trainer.generation import scoring
from trainer.generation.overlap import overlap, tokenization
from trainer.schema.task.seq2seq import Seq2SeqSpec
from trainer.signature import DataInfo, Target
from trainer.tasks import build_task

sacrebleu = pytest.importorskip("sacrebleu")

PEN = "i have a pen on my desk"
# What `BleuScore` of MindSpore 2.7.0 gave for the words of these.
MINDSPORE = [
    ([PEN], [["i have a pen in my desk", "there is a pen on the desk"]], 0.5946035575013605),
    (["a b c d e"], [["a b c d e f"]], 0.8187307530779819),
    (
        ["a a b a c b d c b b", "c b c a b b a c b c", "d d b b b d d d a d"],
        [
            ["c a c d b c b a"],
            ["c a d c a a c d", "b d a d b a b b d d a"],
            ["c c b d b a a c", "c d d d a c c c c d c", "b c a c a a b d c b c a a d"],
        ],
        0.22291343499214064,
    ),
]


@pytest.mark.parametrize(("answers", "references", "expected"), MINDSPORE)
def test_bleu_is_a_hundred_times_mindspores(answers, references, expected):
    assert overlap("bleu", answers, references) == pytest.approx(100 * expected, rel=1e-12)


def test_each_prompt_is_answered_once_and_scored_against_all_its_rows():
    rows = [("Go.", "Va au lit, vite !"), ("Hi", "Salut à toi, mon ami."), ("Go.", "Allez au lit.")]
    written = {"Go.": "Allez au lit.", "Hi": "Salut à toi, mon amie."}
    prompts = [ChatPrompt(Conversation.of_text(prompt), answer, "") for prompt, answer in rows]
    spec = Seq2SeqSpec(metrics=["bleu", "chrf", "exact_match"])
    task = build_task(spec, DataInfo({}, Target("seq2seq", vocabulary=9)))
    prompter = SimpleNamespace(encode=lambda asked: asked.text, tokens_of=str.split)

    def greedy(asked, limits):
        assert asked == ["Go.", "Hi"] and limits == [26, 26]
        return [written[each] for each in asked]

    found = scoring.score(spec, task, SimpleNamespace(prompts=prompts), prompter, greedy, Group())
    given = [*written.values()], [[rows[0][1], rows[1][1]], [rows[2][1], None]]
    assert found == {
        "bleu": sacrebleu.corpus_bleu(*given).score,
        "chrf": sacrebleu.corpus_chrf(*given).score,
        "exact_match": 0.5,
    }


def test_a_script_without_spaces_has_its_own_words():
    texts = "Ça va, 北京 ?", "我喜欢喝绿茶。", "私はお茶が好きです。", "ฉันชอบชา"
    assert [tokenization([[text]]) for text in texts] == ["13a", "zh", "char", "char"]
    assert 50 < overlap("bleu", ["我喜欢喝绿茶吗"], [["我喜欢喝绿茶。"]]) < 100
