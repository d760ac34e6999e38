"""`POST /predict`, and what every request goes through."""

import base64
import csv
import http.client
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import jsonschema
import numpy as np
import pytest
from PIL import Image

from tests.launcher import train
from tests.support import wait_for
from tests.tasks.making import QUICK, write_table
from trainer.serving.fields import under_names

TOKEN = "a secret of some length"


def predicted(run_dir, given):
    """The rows of `mode=predict`."""
    output = run_dir.parent / "predicted.jsonl"
    train(
        "mode=predict",
        f"run_dir={run_dir}",
        f"input={given}",
        f"output={output}",
        cwd=output.parent,
    )
    return [json.loads(line) for line in output.read_text().splitlines()]


def assert_same_answers(served, expected):
    assert [list(row) for row in served] == [list(row) for row in expected]
    for ours, theirs in zip(served, expected, strict=True):
        assert str(ours["prediction"]) == theirs["prediction"]
        odds = {name: value for name, value in theirs.items() if name.startswith("probability")}
        assert {name: ours[name] for name in odds} == pytest.approx(odds, abs=1e-6)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    home = tmp_path_factory.mktemp("served")
    write_table(home / "t.csv")
    words = "data.path=t.csv", "data.label=kind", "data.ignore=[amount,weight]", "model.trees=20"
    train(*words, *QUICK, "steps=10", "run_dir=run", cwd=home)
    with (home / "t.csv").open() as file:
        rows = [row | {name: float(row[name]) for name in "abc"} for row in csv.DictReader(file)]
    return home / "run", rows


@pytest.fixture(scope="module")
def server(table, serving):
    with serving(table[0], "serve.max_rows=200", "serve.max_bytes=100000") as server:
        yield server


def test_concurrent_requests_get_the_answers_of_predict_and_a_bad_one_fails_alone(table, server):
    run_dir, rows = table
    expected = predicted(run_dir, "t.csv")
    assert_same_answers(server.predict(rows), expected)

    bodies = [{"rows": [row | ({"b": "much"} if at == 7 else {})]} for at, row in enumerate(rows)]
    with ThreadPoolExecutor(16) as clients:
        responses = list(clients.map(lambda body: server.ask("/predict", body), bodies))
    assert responses.pop(7)[0] == 422
    assert_same_answers([body["rows"][0] for _, body in responses], expected[:7] + expected[8:])


@pytest.mark.parametrize("change", [{"b": "much"}, {"b": [1, {}]}, None])
def test_a_bad_row_is_named_with_its_field(table, server, change):
    good = table[1][0]
    bad = good | change if change else {name: good[name] for name in good if name != "b"}
    status, body = server.ask("/predict", {"rows": [good, good, bad]})
    (problem,) = body["error"]["problems"]
    assert (status, problem["row"], problem["field"]) == (422, 3, "b")
    assert body["error"]["message"].startswith('row 3, column "b": ')


def test_each_row_may_spell_a_column_in_its_own_way(table, server):
    row = table[1][0]
    shouted = {name.upper() if name == "b" else name: value for name, value in row.items()}
    assert server.ask("/predict", {"rows": [row, shouted]}) == server.ask(
        "/predict", {"rows": [row, row]}
    )


def test_a_nested_object_holds_columns():
    names = ["user.age", "user.home.town"]
    row = {"id": 1, "user": {"Age": 3, "home": {"town": "aix"}}}
    assert under_names(row, names) == {"id": 1, "user.age": 3, "user.home.town": "aix"}
    assert under_names({"user": None}, names) == dict.fromkeys(names)
    assert under_names({"user": {"age": 3}}, names) == {"user.age": 3}


def test_what_is_malformed_or_too_large_is_refused(table, server):
    row = table[1][0]
    bodies = b"{", b"[" * 50_000, [row], {"rows": [3]}, {"rows": [{"a": 1}] * 201}, b" " * 100_001
    assert [server.ask("/predict", body)[0] for body in bodies] == [400, 400, 422, 422, 413, 413]
    assert server.ask("/predict", {"rows": [row]}, {"Host": "rebound.example"})[0] == 403
    assert [server.ask(path)[0] for path in ("/health", "/v1/models", "/predict")] == [
        200,
        404,
        405,
    ]
    assert server.predict([]) == []


def test_the_schema_holds_for_real_requests_and_answers(table, server):
    described = server.ask("/openapi.json")[1]
    pytest.importorskip("openapi_spec_validator").validate(described)
    route, body = described["paths"]["/predict"]["post"], {"rows": table[1][:3]}
    request, response = (
        part["content"]["application/json"]["schema"]
        for part in (route["requestBody"], route["responses"]["200"])
    )
    jsonschema.validate(body, request)
    jsonschema.validate(server.ask("/predict", body)[1], response)
    assert {"a", "b", "c"} <= set(request["properties"]["rows"]["items"]["required"])
    assert "probability_bee" in response["properties"]["rows"]["items"]["required"]


def test_a_token_a_full_queue_and_a_stop_with_a_request_under_way(table, serving):
    run_dir, rows = table
    body, signed = json.dumps({"rows": rows}).encode(), {"Authorization": f"Bearer {TOKEN}"}
    with serving(run_dir, "serve.max_waiting=1", env={"TRAIN_SERVE_TOKEN": TOKEN}) as server:
        assert server.ask("/predict", body, {"Authorization": "Bearer wrong"})[0] == 401
        assert server.ask("/health")[0] == server.ask("/predict", body, signed)[0] == 200

        slow = http.client.HTTPConnection(urlsplit(server.url).netloc)
        slow.request("POST", "/predict", body[:10], signed | {"Content-Length": str(len(body))})
        wait_for(lambda: server.ask("/openapi.json", headers=signed)[0] == 503)
        server.command.send_signal(signal.SIGTERM)
        assert server.command.wait(timeout=0.5) is None
        slow.send(body[10:])
        assert len(json.load(slow.getresponse())["rows"]) == len(rows)
        slow.close()
        assert TOKEN not in server.command.ends_with(0)


def test_another_address_needs_a_token(table, serving):
    words = "mode=serve", "run_dir=run", "serve.host=0.0.0.0"
    refusal = train(*words, cwd=table[0].parent, env={"TRAIN_SERVE_TOKEN": ""}, status=2).stderr
    assert "TRAIN_SERVE_TOKEN" in refusal


def test_pictures_come_as_base64_or_from_one_folder(tmp_path, serving):
    chance = np.random.default_rng(0)
    for number in range(12):
        (folder := tmp_path / "pets" / ("cat", "dog")[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(chance.integers(256, size=(8, 8), dtype=np.uint8)).save(
            folder / f"{number}.png"
        )
    train("data.path=pets", *QUICK, "steps=2", "run_dir=run", cwd=tmp_path)
    (tmp_path / "new.csv").write_text("path\npets/cat/0.png\npets/dog/1.png\n")
    encoded = base64.b64encode((tmp_path / "pets/dog/1.png").read_bytes()).decode()
    with serving(tmp_path / "run", "serve.folder=pets/cat") as server:
        served = server.predict([{"path": "0.png"}, {"path": f"data:image/png;base64,{encoded}"}])
        assert_same_answers(served, predicted(tmp_path / "run", "new.csv"))
        # No other field is taken for the picture.
        (named,) = server.predict([{"path": "0.png", "file": (other := "pets/dog/1.png")}])
        assert named == pytest.approx(served[0] | {"file": other}, abs=1e-6)
        assert server.ask("/predict", {"rows": [{"path": None, "file": other}]})[0] == 422
        cut = encoded[:80]  # Its header is whole.
        for name in ("../dog/1.png", str(tmp_path / "pets/dog/1.png"), "AAAA", None, cut):
            status, body = server.ask("/predict", {"rows": [{"path": "0.png"}, {"path": name}]})
            assert status == 422 and body["error"]["message"].startswith('row 2, column "path": ')


def test_texts_and_arrays(tmp_path, serving):
    texts = ["a fine film", "a dull and very long film indeed", "fine", "so dull"]
    lines = [f"{text} {at},{('good', 'bad')[at % 2]}" for at, text in enumerate(texts * 5)]
    (tmp_path / "t.csv").write_text("\n".join(["text,mood", *lines]))
    waves = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    np.savez(tmp_path / "a.npz", x=waves, y=np.arange(20) % 2)
    cases = {
        "t.csv": (["data=text", "data.label=mood"], [{"text": x.split(",")[0]} for x in lines]),
        "a.npz": ([], [{"x": wave} for wave in waves.tolist()]),
    }
    for name, (words, rows) in cases.items():
        train(f"data.path={name}", *words, *QUICK, "steps=2", f"run_dir={name[0]}", cwd=tmp_path)
        with serving(tmp_path / name[0]) as server, ThreadPoolExecutor(8) as clients:
            served = [answer for (answer,) in clients.map(server.predict, ([row] for row in rows))]
            assert server.ask("/openapi.json")[0] == 200
            if name == "a.npz":
                refusal = server.ask("/predict", {"rows": [rows[0], {"x": [1, 2]}]})[1]["error"]
                assert (refusal["problems"][0]["row"], refusal["problems"][0]["field"]) == (2, "x")
        assert_same_answers(served, predicted(tmp_path / name[0], name))
