import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pydantic import ValidationError

from trainer.data.cells import Column
from trainer.data.columns import words
from trainer.data.columns.words import WordsEncoder


def column(texts):
    return Column(Path("t.csv"), "note", pa.array(texts), np.arange(len(texts)) + 2)


def fit(texts, rows=None):
    return WordsEncoder.fit(column(texts), np.arange(rows or len(texts)))


def encode(encoder, texts):
    out = np.zeros((encoder.width, len(texts)), np.float32)
    remark = encoder.encode(column(texts), None, out)
    return out.T, remark


def test_weights_are_tf_idf_of_the_terms_that_repeat():
    encoder = fit(["a b", "a b", "a c", "a"])
    assert encoder.terms == ["<a>", "<b>", "a b"]
    rare = 1 + math.log(4 / 2)
    expected = np.array([1 + math.log(2), rare, rare])
    (row,), remark = encode(encoder, ["a a b"])
    assert row == pytest.approx(expected / np.linalg.norm(expected), abs=1e-4)
    assert remark is None


def test_only_training_rows_are_fitted():
    assert fit(["a", "a", "b", "b"], rows=2).terms == ["<a>"]


def test_case_spacing_and_unicode_form_change_nothing():
    encoder = fit(["café crème, it's ok?"] * 2)
    rows, _ = encode(
        encoder, ["café crème, it's ok?", "CAFE\u0301 \r\n Cre\u0300me ,\xa0it\u2019s OK ?"]
    )
    assert rows[0].all()
    assert (rows[0] == rows[1]).all()


@pytest.mark.parametrize(
    ("seen", "alike", "other"),
    [
        ("transfer", "tranfsers", "account"),
        ("我的银行卡丢了", "银行卡在哪里", "今天天气很好"),
        ("किताब", "किताबें", "मौसम"),
    ],
)
def test_pieces_match_across_endings_and_without_spaces(seen, alike, other):
    rows, _ = encode(fit([seen, seen, other, other]), [seen, alike, other])
    assert rows[1] @ rows[0] > 0.2
    assert rows[1] @ rows[2] == 0


def test_a_text_with_nothing_known_is_reported_and_a_missing_one_is_not():
    rows, remark = encode(fit(["a", "a"]), ["", "N/A", "a", "zzz"])
    assert rows[:, 0].tolist() == [0, 0, 1, 0]
    assert "1 text with no word known" in remark
    assert "line 5" in remark


def test_the_width_is_bounded_and_falls_for_a_long_table():
    texts = [f"w{number // 2}" for number in range(10_000)]
    assert fit(texts).width == words.MAX_TERMS
    assert fit(texts + [""] * 190_000).width * 200_000 <= 2**26


def test_a_text_is_cut_aloud(monkeypatch):
    monkeypatch.setattr(words, "MAX_CHARACTERS", 100)
    texts = ["a " * 50 + "b", "a " * 50 + "b", "a"]
    encoder = fit(texts)
    assert "<b>" not in encoder.terms
    assert "2 texts cut to 100 characters" in encode(encoder, texts)[1]


def test_it_is_saved_whole():
    encoder = fit(["my card", "my cards"])
    assert WordsEncoder.model_validate_json(encoder.model_dump_json()) == encoder
    with pytest.raises(ValidationError, match="differ in number"):
        WordsEncoder(column="note", terms=["a"], weights=[], characters=1)
