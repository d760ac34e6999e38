"""What a user of Hydra expects, with Hydra itself as the reference."""

import json
import random
import shlex
from datetime import datetime

import jsonschema
import pytest
import yaml
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from tests.support import ROOT
from trainer.cli.completion import candidates
from trainer.cli.main import run
from trainer.schema.json_schema import json_schema

GLOBAL = "# @package _global_\n"
# The layout of lightning-hydra-template, with this project's keys in it.
TEMPLATE = {
    "train": f"""{GLOBAL}
defaults:
  - _self_
  - data: table
  - model: small
  - callbacks: default
  - logger: null
  - trainer: default
  - paths: default
  - hydra: default
  - experiment: null
  - optional local: default
  - debug: null
task_name: train
vars: {{tags: [dev], rate: 0.002, size: wide, sizes: {{wide: [64, 64], narrow: [8]}}}}
seed: 1
""",
    "data/table": "path: ${paths.data_dir}/t.csv\nlabel: y",
    "model/small": "type: mlp\nhidden: [8]\ndropout: 0.1",
    "model/big": "defaults: [small, norm: layered]\nhidden: ${vars.sizes.${vars.size}}",
    "model/own": "_target_: torch.nn.Linear\nin_features: 1\nout_features: ${seed}",
    "model/norm/layered": "# @package model\nnorm: layer",
    "model/norm/batched": "# @package model\nnorm: batch",
    "callbacks/default": "defaults: [stopping, _self_]\nearly_stopping: {patience: 7}",
    "callbacks/stopping": "early_stopping: {monitor: valid/loss, patience: 3}",
    "callbacks/none": "",
    "logger/history": "# @package callbacks\nhistory: {}",
    "logger/many": "# @package callbacks\ndefaults: [history]\nloss_monitor: {}",
    "trainer/default": f"{GLOBAL}epochs: 10\noptimizer: {{lr: '${{vars.rate}}'}}",
    "trainer/cpu": f"{GLOBAL}defaults: [default]\ndevice: cpu",
    "paths/default": """
root_dir: ${oc.env:PROJECT_ROOT}
data_dir: ${paths.root_dir}
log_dir: ${paths.root_dir}/logs/
""",
    "hydra/default": """
defaults: [override hydra_logging: disabled, override job_logging: disabled]
run:
  dir: ${paths.log_dir}/${task_name}/runs/${now:%Y-%m-%d}_${now:%H-%M-%S}
sweep:
  dir: ${paths.log_dir}/${task_name}/multiruns
  subdir: ${hydra.job.num}
job_logging:
  handlers: {file: {filename: "${hydra.runtime.output_dir}/${task_name}.log"}}
""",
    "experiment/example": f"""{GLOBAL}
defaults: [override /model: big, override /trainer: cpu, override /logger: many]
vars: {{tags: [a, b]}}
seed: 12
batch_size: ${{oc.select:vars.batch,64}}
model: {{dropout: 0.3}}
""",
    "debug/default": f"{GLOBAL}task_name: debug\nepochs: 1\nhydra: {{verbose: true}}",
    "debug/short": f"{GLOBAL}defaults: [default]\nlog_every: 1",
    "extra/seeded": f"{GLOBAL}defaults: [override /model: small]\nseed: 77",
}
FLAGS = "--config-path configs --config-name train"
WORDS = [
    ["", "experiment=example"],
    ["", "model=small", "model=big model/norm=batched", "model=big"],
    ["", "logger=history", "~logger", "logger=[history,many]"],
    ["", "debug=short", "debug=default"],
    ["", "callbacks=none", "callbacks=stopping"],
    ["", "trainer=cpu", "trainer=default"],
    ["", "seed=3", "vars.size=narrow", "+extra=seeded", "paths.data_dir=.", "model.hidden=[3]"],
]


@pytest.fixture
def template(project, monkeypatch):
    for name, text in TEMPLATE.items():
        project.write(f"configs/{name}.yaml", text)
    monkeypatch.setenv("PROJECT_ROOT", str(project.home))
    monkeypatch.chdir(project.home)
    return project


def printed(line, capsys):
    assert run(shlex.split(line)) == 0, capsys.readouterr().err
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize("seed", range(12))
def test_the_printed_config_is_hydras(template, capsys, seed):
    chance = random.Random(seed)
    line = " ".join(chance.choice(words) for words in WORDS) if seed else "model=own"
    with initialize_config_dir(str(template.home / "configs"), version_base="1.3"):
        config = compose("train", line.split())
    for flag in ("", "--resolve"):
        expected = OmegaConf.to_container(config, resolve=bool(flag))
        found = printed(f"{FLAGS} {line} --cfg job {flag}", capsys)
        assert {"callbacks": {}} | found == {"callbacks": {}} | expected, line


def test_the_layout_gives_a_run_in_hydras_directory(template):
    request = template.request(f"{FLAGS} experiment=example debug=short")
    spec, started = request.spec, datetime.fromtimestamp(request.command.started)
    assert spec.run_dir == str(template.home / f"logs/debug/runs/{started:%Y-%m-%d_%H-%M-%S}")
    assert (spec.model.hidden, spec.model.norm, spec.batch_size) == ([64, 64], "layer", 64)
    assert spec.callbacks.history and spec.callbacks.early_stopping.patience == 7
    assert request.name == "example" and "hydra.job_logging" in request.notices[0]
    assert template.request(f"{FLAGS} -m").spec.run_dir == str(
        template.home / "logs/train/multiruns"
    )


def test_a_run_remembers_its_files_choices_values_and_time(template):
    path = template.home / "configs/logger/history.yaml"
    stamp = "{stamp: '${task_name} ${now:%H:%M:%S.%f}', here: '${hydra:runtime.output_dir}'}"
    path.write_text(f"{GLOBAL}checkpoint: {{metadata: {stamp}}}\nlog_every: 2")
    first = template.start(f"{FLAGS} run_dir=a logger=history model=big vars.rate=0.5")
    assert first.spec.checkpoint.metadata["here"] == str(template.home / "a")
    assert template.request("run_dir=a").changes == []
    assert template.request(f"{FLAGS} run_dir=a logger=history model=big").changes == []

    path.write_text(path.read_text().replace("log_every: 2", "log_every: 3"))
    changed = template.request("run_dir=a vars.rate=0.25").changes
    assert {c.key: c.new for c in changed} == {
        "log_every": 3,
        "optimizer.lr": 0.25,
        "vars.rate": 0.25,
    }
    assert template.request(f"{FLAGS} run_dir=a ~logger").spec.checkpoint.metadata == {}


@pytest.mark.parametrize(
    ("words", "subject", "reason"),
    [
        ("vars.raet=1", "vars.raet", 'Did you mean "vars.rate"'),
        ("paths.data_dri=x", "paths.data_dri", 'Did you mean "paths.data_dir"'),
        ("unused=1", "unused", "no such key"),
        ("logger=histroy", "logger=histroy", "Did you mean logger=history"),
        ("hydra.job.chdir=true", "hydra.job.chdir", "where the command is typed"),
        ("hydra.run.dri=x", "hydra.run.dri", "Did you mean hydra.run.dir"),
        ("--config-name tarin", "--config-name=tarin", "Did you mean --config-name=train"),
        ("--config-dir cnofigs", "--config-dir=cnofigs", 'Did you mean "configs"'),
        ("hydra/sweeper=halving", "hydra/sweeper", "Add -m"),
        ("hydra/launcher=submitit_slurm", "hydra/launcher", "Add -m"),
        ("--resolve", "--resolve", "--cfg job"),
        ("'seed=${vars.nope}'", "seed", "vars.nope"),
    ],
)
def test_what_would_have_no_effect_is_refused(template, words, subject, reason):
    ((found, why),) = template.problems(f"{FLAGS} {words}").items()
    assert found.startswith(subject) and reason in why


def test_a_variable_is_needed_only_where_it_is_used(template, monkeypatch):
    monkeypatch.delenv("PROJECT_ROOT")
    assert template.request(f"{FLAGS} run_dir=a data.path=t.csv").spec.seed == 1
    assert "PROJECT_ROOT" in "".join(template.problems(f"{FLAGS} run_dir=a").values())


def test_a_choice_that_must_be_made_is_not_asked_of_a_resume(project):
    project.write("conf/model/tiny.yaml", "hidden: [2]")
    project.write("conf/config.yaml", "defaults:\n  - model: ???\ndata: {path: t.csv, label: y}")
    assert "You must specify 'model'" in project.problems("run_dir=a")["conf/config.yaml"]
    project.start("run_dir=a model=tiny")
    assert project.request("run_dir=a").spec.model.hidden == [2]


def test_a_part_of_the_config_is_printed(template, capsys):
    assert printed(f"{FLAGS} -c job -p model", capsys) == yaml.safe_load(TEMPLATE["model/small"])
    assert printed("+experiment=digits --cfg hydra", capsys).keys() == {"hydra"}


def test_the_shell_gets_keys_options_and_files(template, capsys, monkeypatch):
    def ways(line):
        return candidates(line, template.home)

    assert ways("optimizer.wei") == ["optimizer.weight_decay="]
    assert ways("seed=1 +experiment=digi") == ["+experiment=digits"]
    assert ways(f"{FLAGS} logger=") == ["logger=history", "logger=many"]
    assert ways("mode=pre") == ["mode=predict"]
    template.write("t$(x).csv", "")
    assert ways("data.path=t") == ["data.path=t.csv"]
    monkeypatch.setenv("COMP_LINE", "train devi")
    assert run(["-sc", "query=bash"]) == 0 and capsys.readouterr().out == "device=\n"
    assert run(["-sc", "install=bash"]) == 0 and "complete -o nospace" in capsys.readouterr().out


def test_an_editor_accepts_the_shipped_recipes_and_marks_mistakes():
    jsonschema.Draft7Validator.check_schema(schema := json.loads(json.dumps(json_schema())))
    validator = jsonschema.Draft7Validator(schema)
    for recipe in (ROOT / "recipes").glob("*.yaml"):
        validator.validate(yaml.safe_load(recipe.read_text()))
    validator.validate(yaml.safe_load("{optimizer: sgd, callbacks: [history], seed: '${vars.a}'}"))
    mistakes = "epohcs: 3", "epochs: 0", "optimizer: {type: sgd, betas: [0.9, 0.9]}", "model: mpl"
    assert not any(validator.is_valid(yaml.safe_load(text)) for text in mistakes)
