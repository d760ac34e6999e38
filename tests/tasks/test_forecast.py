"""`task=forecast`, from a file to scores, forecasts, requests and the page."""

import json
from datetime import date
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch

import trainer
from tests.data.series import days, weekly, write
from tests.launcher import train
from tests.serving.conftest import serving  # noqa: F401
from tests.support import shared, summary
from tests.tasks.making import read_csv, weights_of
from trainer.config.request import load_request
from trainer.inference.opening import open_as_guest
from trainer.inference.predictor import Predictor
from trainer.serving.rows import RowAnswers

COUNT, TRAINED, TESTED, HORIZON = 260, 180, 220, 9
WORDS = (
    *(f"data.horizon={HORIZON}", "data.valid=40", "data.test=40", "task.loss=quantile"),
    *("steps=120", "eval_every=60", "threads=1", "device=cpu", "sink.compile=false"),
    "task.metrics=[mase,mae,mse,rmse,standardized_mae,standardized_mse,pinball,coverage,"
    "interval_width,{_target_:tests.tasks.test_forecast.largest_error}]",
)
TRUST = "trust_code=true"


def largest_error(y_true, y_pred):
    return np.abs(y_true - y_pred).max()


def series():
    """Of very different scales, one of them constant and one with missing values."""
    gappy = weekly(COUNT, 2)
    gappy[[50, 51, 200, 225, 240, 241]] = np.nan
    large, small = (weekly(COUNT) * 1e4).round(), (weekly(COUNT, 1) / 1e3).round(6)
    return {"large": large, "small": small, "<b>gappy": gappy, "flat": np.full(COUNT, 3.5)}


def fit(home, columns):
    write(home / "load.csv", {"day": days(COUNT), **columns})
    return train("data.path=load.csv", *WORDS, "run_dir=run", cwd=home).stdout


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("forecast")
    printed = fit(home, series())
    return SimpleNamespace(path=home / "run", printed=printed, home=home)


@pytest.fixture(scope="module")
def loaded(run):
    return trainer.load(run.path, TRUST)


def records(first=0, end=COUNT):
    columns = {"day": days(COUNT).astype(str), **series()}
    rows = (
        {name: column[at].item() for name, column in columns.items()} for at in range(first, end)
    )
    return [{name: None if cell != cell else cell for name, cell in row.items()} for row in rows]


def expected_scores(forecast):
    """Score `forecast(name, origin) -> [levels, steps]` on every test window, with numpy alone."""
    errors, deviations, naive = [], [], []
    for name, values in series().items():
        past = values[:TRAINED]
        for origin in range(TESTED, COUNT - HORIZON + 1):
            known = ~np.isnan(true := values[origin : origin + HORIZON])
            errors.append((forecast(name, origin) - true)[:, known])
            deviations += [np.nanstd(past) or 3.5] * known.sum()
            naive += [np.nanmean(np.abs(past[7:] - past[:-7]))] * known.sum()
    errors, naive, levels = np.hstack(errors), np.array(naive), np.array([[0.05], [0.5], [0.95]])
    low, point, high = errors
    pinball = np.maximum(-levels * errors, (1 - levels) * errors)
    points = {
        "mase": np.mean(np.abs(point[naive > 0]) / naive[naive > 0]),
        "mae": np.abs(point).mean(),
        "mse": np.mean(point**2),
        "rmse": np.mean(point**2) ** 0.5,
        "standardized_mae": np.abs(point / deviations).mean(),
        "standardized_mse": np.mean((point / deviations) ** 2),
        "largest_error": np.abs(point).max(),
    }
    return points, {
        "loss": (pinball / deviations).mean(),
        "pinball": pinball.mean(),
        "coverage": np.mean((low <= 0) & (high >= 0)),
        "interval_width": np.mean(high - low),
    }


def of_test(metrics, names):
    return {name: metrics[f"test/{name}"] for name in names}


def test_the_horizon_implies_the_task_and_the_model_beats_both_naive_forecasts(run):
    assert "forecast (data.horizon asks for the next 9 steps of 1 day of 4 series)" in run.printed
    assert "mase leaves out 1 series" in run.printed and "the last value gives" in run.printed
    found = summary(run.path)
    assert found["metrics"]["test/mase"] < 0.95 * found["baseline"]["metrics"]["test/mase"]
    assert 0.8 < found["metrics"]["test/coverage"] < 0.99


def test_the_scores_are_those_of_numpy_on_the_predictions(run, command, tmp_path):
    output = tmp_path / "held_out.csv"
    command("mode=predict", f"run_dir={run.path}", TRUST, "held_out=true", f"output={output}")
    rows = read_csv(output)
    levels = np.array([rows[f"quantile_{level}"] for level in (0.05, 0.5, 0.95)], float)
    keys = zip(rows["series"], rows["day"], rows["step"], strict=True)
    starts = {(name, day): at for at, (name, day, step) in enumerate(keys) if step == "1"}

    def forecast(name, origin):
        return levels[:, starts[name, str(days(COUNT)[origin])] :][:, :HORIZON]

    points, intervals = expected_scores(forecast)
    metrics = summary(run.path)["metrics"]
    assert of_test(metrics, points | intervals) == pytest.approx(points | intervals, rel=1e-4)


@pytest.mark.parametrize("season", [1, 7])
def test_the_naive_scores_are_those_of_numpy(run, season):
    columns = series()

    def forecast(name, origin):
        pasts = (columns[name][origin - season + at % season :: -season] for at in range(HORIZON))
        return np.array([[past[~np.isnan(past)][0] for past in pasts]]).repeat(3, axis=0)

    baseline, (points, _) = summary(run.path)["baseline"], expected_scores(forecast)
    metrics = baseline["metrics"] if season == 7 else baseline["others"]["the last value"]
    assert of_test(metrics, points) == pytest.approx(points, rel=1e-4)


def test_held_out_values_change_no_trained_bit(run, tmp_path):
    columns = series()
    for values in columns.values():
        values[TRAINED:] = 100 - 3 * values[TRAINED:][::-1]
    fit(tmp_path, columns)
    torch.testing.assert_close(weights_of(tmp_path / "run"), weights_of(run.path), rtol=0, atol=0)
    assert summary(tmp_path / "run")["metrics"] != summary(run.path)["metrics"]


def test_predict_gives_the_steps_after_the_data_in_each_series_own_units(run, command, tmp_path):
    command("mode=predict", f"run_dir={run.path}", TRUST, f"output={tmp_path / 'next.csv'}")
    rows = read_csv(tmp_path / "next.csv")
    assert [*rows][:5] == ["series", "day", "step", "prediction", "quantile_0.05"]
    assert rows["day"] == days(COUNT + HORIZON)[COUNT:].astype(str).tolist() * 4
    predicted = np.array(rows["prediction"], float).reshape(4, HORIZON)
    for own, values in zip(predicted, series().values(), strict=True):
        assert own[:7] == pytest.approx(values[-7:], abs=np.nanstd(values))


def test_a_name_like_a_formula_is_noted_and_explain_is_refused(command, tmp_path):
    write(tmp_path / "a.csv", {"shop": ["=A1"] * 40, "day": days(40), "-x": weekly(40)})
    words = "data.group=shop", "data.horizon=2", "steps=1", "threads=1", "sink.compile=false"
    train("data.path=a.csv", *words, "run_dir=run", cwd=tmp_path)
    asked = f"run_dir={tmp_path / 'run'}"
    for rows in ("held_out=false", "held_out=true"):
        printed = command("mode=predict", asked, rows, f"output={tmp_path / rows[9:]}.csv")
        assert 'Column "shop": text such as "=A1"' in printed and '"series": text' in printed
    assert "apostrophe" not in command("mode=predict", asked, f"output={tmp_path / 'a.jsonl'}")
    assert "one series" in " ".join(command("mode=explain", asked, status=2).split())


def test_frames_give_frames_whose_times_keep_their_type(loaded):
    pandas = pytest.importorskip("pandas")
    expected = loaded.predict(records())
    frame = pandas.DataFrame(records()[::-1]).astype({"day": "M8[ns]"}).set_index("day")
    found = loaded.predict(frame.tz_localize("America/Santiago", nonexistent="shift_forward")[:9])
    assert found["day"][0] == pandas.Timestamp("2023-09-18", tz="America/Santiago")
    assert loaded.predict(frame)["prediction"].tolist() == [row["prediction"] for row in expected]
    table = loaded.predict(pa.table({"day": days(COUNT), "large": series()["large"]}))
    assert table["day"].to_pylist() == [date(2023, 9, 18 + at) for at in range(HORIZON)]
    with pytest.raises(trainer.InputError, match="needs a history with its times"):
        loaded.predict(np.zeros(30))


def test_requests_that_wait_together_are_not_mixed(run, loaded):
    request = load_request(["mode=serve", f"run_dir={run.path}", TRUST])
    answers, sent = RowAnswers(Predictor(open_as_guest(request)), request.spec.serve), []
    histories = records(0, 100), records(100, 200), [{"day": "2023-01-01"}], records(90, 95)
    answers.answer([SimpleNamespace(given=rows, send=sent.append) for rows in histories])
    assert isinstance(sent[2], trainer.InputError)
    for at in (0, 1, 3):
        assert sent[at]["rows"] == loaded.predict(histories[at])


def test_the_server_answers_as_it_describes(run, loaded, serving):  # noqa: F811
    with serving(run.path, TRUST, "threads=1") as server:
        rows, (_, described) = server.predict(records()), server.ask("/openapi.json")
        status, refusal = server.ask("/predict", {"rows": [{"day": "soon", "large": 1}]})
    expected = loaded.predict(records())
    for name in expected[0]:
        found, own = ([row[name] for row in each] for each in (rows, expected))
        assert found == (own if name in ("series", "day") else pytest.approx(own, rel=1e-5))
    answer = described["paths"]["/predict"]["post"]["responses"]["200"]["content"]
    assert answer["application/json"]["schema"]["properties"]["rows"]["items"]["required"] == [
        *rows[0]
    ]
    assert status == 422 and "soon" in json.dumps(refusal)


def test_the_report_draws_each_series_with_its_interval(run):
    page = (run.path / "report.html").read_text()
    assert page.count('class="interval c0"') == 4 and "&lt;b&gt;gappy" in page
    stored = json.loads((run.path / "diagnostics.json").read_text())["splits"]["test"]
    first = stored["forecasts"][0]
    assert first["history"] + first["true"] == series()["large"][-len(first["times"]) :].tolist()
    assert first["times"][-1] == str(days(COUNT)[-1])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data=series"], "Say how many steps ahead"),
        (["task=forecast", "data.label=large"], "forecast needs data=series"),
        (["data.horizon=3", "task=regression"], "data=series is for task=forecast"),
        (["data.horizon=3", "data.test=later.csv"], "mode=eval input=FILE"),
        (["data.horizon=3", "data.folds=3"], "data=series has no use for it"),
        (["data.horizon=3", "task.loss._target_=torch.nn.L1Loss"], "mse, mae, huber or quantile"),
    ],
)
def test_refusals(run, command, words, message):
    assert message in command("mode=check", f"data.path={run.home}/load.csv", *words, status=2)


@pytest.mark.slow
def test_etth1_with_the_defaults(tmp_path):
    path = shared("data/etth1/ETTh1.csv")
    printed = train("+experiment=etth1", f"data.path={path}", "run_dir=run", cwd=tmp_path)
    assert f"{7 * (2880 - 96 + 1):,} test" in printed.stdout
    assert summary(tmp_path / "run")["metrics"]["test/standardized_mse"] <= 0.38
