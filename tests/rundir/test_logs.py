"""Logs of JSON lines, through appends, cuts and kills."""

import json
import random

from trainer.rundir.logs import JsonLog, read_rows


def test_a_log_survives_any_mix_of_appends_cuts_and_torn_lines(tmp_path):
    for number, rng in enumerate(map(random.Random, range(20))):
        path, steps = tmp_path / f"{number}.jsonl", 0
        log = JsonLog(path)
        for action in rng.choices(["append", "cut", "tear"], [3, 1, 1], k=15):
            if action == "append":
                first, steps = steps + 1, steps + rng.randint(0, 4)
                log.append({"step": step, "text": "é\n"} for step in range(first, steps + 1))
            elif action == "cut":
                steps = rng.randint(0, steps)
                log.cut(lambda row, last=steps: row["step"] <= last)
            else:
                log.close()
                with path.open("ab") as file:
                    file.write(b'{"step": 999}'[: rng.randint(1, 13)])
                assert len([*read_rows(path)]) == steps
                log = JsonLog(path)
            lines = path.read_text().splitlines()
            assert [json.loads(line)["step"] for line in lines] == [*range(1, steps + 1)]
        log.close()


def test_a_log_is_strict_json(tmp_path):
    log = JsonLog(tmp_path / "log")
    log.append([{"a": float("nan"), "b": [float("inf"), 1.5]}])
    log.close()
    assert (tmp_path / "log").read_text() == '{"a": null, "b": [null, 1.5]}\n'
