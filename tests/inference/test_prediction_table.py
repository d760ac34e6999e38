"""New rows in, and a table of predictions out."""

import csv
import io

import numpy as np
import pytest
import torch

from tests.data.tables import HEADER, load, read_inputs, sample_rows, two_kinds, write
from trainer.errors import InputError
from trainer.inference.prediction_table import format_predictions, formula_notices
from trainer.schema.data import TableSpec
from trainer.schema.task.labelled import AutoTaskSpec
from trainer.signature import INPUTS
from trainer.tasks import build_task

TABLE = [HEADER, *sample_rows()]


def table_of(outputs, carried, fitted):
    task, logits = build_task(AutoTaskSpec(), fitted.info), torch.tensor(np.float32(outputs))
    answers = task.answer(lambda given: given, {"inputs": logits})
    text = b"".join(format_predictions(answers, carried)).decode()
    return list(csv.reader(io.StringIO(text)))


def test_new_rows_are_encoded_like_training_rows(tmp_path):
    dataset = load(tmp_path, TABLE, valid=0.0, ignore=["length"])
    rows = [[row[2], f"{at:03}", row[1], row[0]] for at, row in enumerate(TABLE)]
    rows[0] = ["Town", "ticket", "length", "Body Mass"]
    inputs, carried = read_inputs(
        TableSpec(), write(tmp_path, rows), "input", dataset.preprocessing, []
    )
    np.testing.assert_array_equal(inputs, dataset.train.arrays[INPUTS])
    assert list(carried) == ["ticket", "length"]
    assert carried["ticket"][:2] == ["001", "002"]


def test_unseen_and_missing_values_keep_their_rows_and_are_reported(tmp_path):
    fitted = load(tmp_path, TABLE, valid=0.0).preprocessing
    path, notices = write(tmp_path, [HEADER, ["NA", "1", "Lyon", "cow"]]), []
    inputs, carried = read_inputs(TableSpec(), path, "input", fitted, notices)
    assert np.isfinite(inputs).all()
    assert inputs[0, 3:].tolist() == [0, 0, 0, 0]
    assert carried == {}
    assert "missing" in notices[0]
    assert '"Lyon", line 2' in notices[1]


def test_empty_rows_among_the_others_are_reported(tmp_path):
    fitted, notices = load(tmp_path, TABLE).preprocessing, []
    path = write(tmp_path, [HEADER, TABLE[1], [""] * 4, [], TABLE[2], [], [""] * 4])
    assert len(read_inputs(TableSpec(), path, "input", fitted, notices)[0]) == 2
    assert notices == ["table.csv: skipped 2 empty rows among the others."]


def test_a_column_does_not_stand_in_for_its_namesake(tmp_path):
    fitted = load(tmp_path, {"x": [1, 2], "X": [3, 5], "kind": two_kinds(2)}, valid=0.0)
    with pytest.raises(InputError, match="lacks: X"):
        read_inputs(TableSpec(), write(tmp_path, {"x": [1]}), "input", fitted.preprocessing, [])


def test_classes_come_with_probabilities_and_clashing_names_give_way(tmp_path):
    fitted = load(tmp_path, TABLE).preprocessing
    carried = {"prediction": ["a", "b"], "input_prediction": ["c", "d"]}
    assert table_of([[0, np.log(3)], [1000, 0]], carried, fitted) == [
        [
            "input_input_prediction",
            "input_prediction",
            "prediction",
            "probability_cat",
            "probability_dog",
        ],
        ["a", "c", "dog", "0.25", "0.75"],
        ["b", "d", "cat", "1", "0"],
    ]


@pytest.mark.parametrize(("mean", "scale"), [(1e9, 1), (3e-9, 1e-9), (-5, 2000)])
def test_numbers_come_back_in_the_labels_units(tmp_path, mean, scale):
    columns = {"x": [0, 1], "y": [mean - scale, mean + scale]}
    fitted = load(tmp_path, columns, "y", "regression", valid=0.0).preprocessing
    outputs = np.linspace(-2, 2, 5000)
    header, *rows = table_of(outputs[:, None], {}, fitted)
    assert header == ["prediction"]
    values = np.array([float(value) for (value,) in rows])
    np.testing.assert_allclose(values, mean + scale * outputs, rtol=0, atol=1e-6 * scale)


def test_formulas_become_text_and_ordinary_values_stay(tmp_path):
    fitted = load(tmp_path, {"x": [0, 1], "kind": ["-1", "=A1"]}, task="classification", valid=0.0)
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "-cmd|x"]
    ordinary = ["-5", "-1.5e-3", "+33 6 12", "-", "007", "a=b", "A-1", 'say "hi",\nbye', ""]
    texts = formulas + ordinary
    outputs = [[0, 1]] + [[1, 0]] * (len(texts) - 1)
    header, *rows = table_of(outputs, {"=id": texts}, fitted.preprocessing)
    assert header[0] == "'=id"
    assert [row[0] for row in rows] == [f"'{text}" for text in formulas] + ordinary
    assert [row[1] for row in rows[:2]] == ["'=A1", "-1"]


@pytest.mark.parametrize("separator", [",", "\t"])
def test_a_line_break_of_any_kind_stays_in_its_cell(separator):
    texts = ["a\rb", "a\r", "a\r\n", "\n", "plain"]
    written = b"".join(format_predictions({"prediction": texts}, {"id": texts}, separator))
    _, *rows = csv.reader(io.StringIO(written.decode(), newline=""), delimiter=separator)
    assert rows == [[text, text] for text in texts]
    assert written.endswith(b"plain\n")


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_later_file_follows_the_decimal_mark_of_training(tmp_path, separator):
    german = "area;rooms;kind\n2.500;2,5;cat\n1.250;3;dog\n"
    fitted = load(tmp_path, german, valid=0.0, normalize=False).preprocessing
    for row, expected in [("2.500 3", [2500, 3]), ("2.500 3.5", [2.5, 3.5])]:
        new = write(tmp_path, f"area rooms kind\n{row} cat\n".replace(" ", separator), "new.csv")
        assert read_inputs(TableSpec(), new, "input", fitted, [])[0].tolist() == [expected]
        assert load(tmp_path, german, valid=str(new), normalize=False).valid.arrays[
            INPUTS
        ].tolist() == [expected]


@pytest.mark.parametrize(
    ("training", "later"),
    [
        ("a,b,kind\n2.5,1,cat\n3,1,dog\n", "a;b\n2.500;1\n"),
        ("a,b,kind\n2,1,cat\n3,1,dog\n", "a\tb\n2,500\t1\n"),
        ("a;b;kind\n2,5;1.5;cat\n3;1;dog\n", "a,b\n2.500,1\n"),
    ],
)
def test_a_mark_that_training_cannot_settle_is_not_guessed(tmp_path, training, later):
    fitted = load(tmp_path, training, valid=0.0).preprocessing
    with pytest.raises(InputError, match=r"data\.decimal"):
        read_inputs(TableSpec(), write(tmp_path, later, "new.csv"), "input", fitted, [])


def test_cells_that_get_an_apostrophe_are_announced(tmp_path):
    fitted = load(tmp_path, {"x": [1, 2], "kind": ["+ve", "none"]}, valid=0.0).preprocessing
    of_class, of_user = formula_notices({"user": ["u1", "@u57"], "gain": ["-1", "+2"]}, fitted)
    assert '"+ve"' in of_class
    assert of_user.startswith('Column "user": text such as "@u57"')
