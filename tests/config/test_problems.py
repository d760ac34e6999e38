"""What a user is told about a wrong config."""

import pytest

DATA = "data.path=t.csv data.label=y"


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("optimizer.weight_decy=1", "adamw has no such key. Did you mean optimizer.weight_decay?"),
        ("+epoch=1", "Did you mean epochs?"),
        ("lr=1", "Did you mean optimizer.lr"),
        ("learning_rate=1", "Did you mean optimizer.lr"),
        ("optimizer.learning_rate=1", "Did you mean optimizer.lr"),
        ("metrics=[f1]", "Did you mean task.metrics?"),
        ("workers=2", "Did you mean parallel.workers?"),
        ("optimizer.momentum=0.9", "It needs optimizer=muon, optimizer=sgd or optimizer=rmsprop."),
        ("~callbacks.progres", "Did you mean callbacks.progress?"),
        ("sink.type=x", "sink has no such key."),
        ("parallel.experts=2", "parallel has no such key."),
        ("optimizer=sdg", "Did you mean optimizer=sgd?"),
        ("optimizer.type=adamm", 'adagrad or custom. Did you mean "adam"?'),
        ("precision=int8", "The options: bf16, fp16, fp32"),
        ("precision.type=int8", "Expected fp32, bf16 or fp16."),
        ("data=t.csv", "Did you mean data.path=t.csv?"),
        ("parallel=2", "Its keys: workers"),
        ("+experiment=digit", "Did you mean +experiment=digits?"),
        ("sink.size=0", "Expected a whole number (at least 1), auto or -1."),
        ("sink.compile=ture", 'Did you mean "true"?'),
        ("epochs=1.5", "Expected a whole number (at least 1) or null."),
        ("epochs=true", "Expected a whole number"),
        ("seed=1e30", "below 9,223,372,036,854,775,808"),
        ("optimizer.lr=nan", "Expected a number (above 0)."),
        ("data.valid=20", "Expected a number (at least 0, below 1) or a path."),
        ("model.hidden=[8,0]", "Expected a whole number (at least 1, at most 1,048,576)."),
        ("optimizer.betas=[0.9]", "at least 2 items"),
        ("time_limit=30", "a time with its unit"),
        ("fault_tolerance.inject=[{kind:kill}]", "This key is required."),
        ("model.init_from.strict=false", "This key is required."),
        ("epochs.max=3", "It has no key max."),
        ("seed=0,1", "sweeps"),
        ("model.hidden=8,8", "[8,8]"),
        ("data.ignore=a,b", "[a,b]"),
        ("model.hidden=[8,", "Expected ] at the end."),
        ("epochs=", "The value is missing."),
        ("--batch-size=3", "Did you mean batch_size=3?"),
        ("predict", "Did you mean mode=predict?"),
        ("digits", "Did you mean +experiment=digits?"),
    ],
)
def test_one_mistake_gets_one_sentence(project, word, expected):
    (reason,) = project.problems(DATA, word).values()
    assert expected in reason


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("epochs=1 steps=1", "steps=1"),
        ("schedule=cosine", "schedule.type=cosine"),
        ("schedule=linear", "schedule.type=linear"),
        ("schedule=wsd", "schedule.type=wsd"),
        ("data.valid=0", "data.valid=0"),
        ("epochs=1 callbacks=early_stopping data.valid=0", "data.valid=0"),
        ("eval_every=5s", "eval_every=5s"),
        ("epochs=1 callbacks=early_stopping eval_every=5s", "eval_every=5s"),
        ("~callbacks.early_stopping", "callbacks.early_stopping=null"),
        ("micro_batch_size=33", "micro_batch_size=33"),
        ("batch_size=3 parallel.workers=2 parallel.nodes=2", "batch_size=3"),
        ("parallel.workers=33", "batch_size=32 (default)"),
        ("parallel.reproducible=true", "parallel.reproducible=true"),
        ("fault_tolerance.inject=[{kind:kill,step:1,rank:1}]", "fault_tolerance.inject.0.rank=1"),
        ("optimizer=sgd optimizer.nesterov=true", "optimizer"),
        ("input=t.csv", "input=t.csv"),
        ("output=o.csv", "output=o.csv"),
        ("mode=check weights=best", "weights=best"),
        ("data.path=null", "data.path=null"),
    ],
)
def test_keys_in_conflict(project, line, key):
    (subject,) = project.problems(f"{DATA} {line}")
    assert subject.startswith(key)


def test_the_same_keys_without_a_conflict(project):
    spec = project.spec(
        "epochs=1 schedule=cosine data.valid=0 eval_every=5s ~callbacks.early_stopping "
        "micro_batch_size=32 parallel.workers=32 parallel.reproducible=true "
        "fault_tolerance.inject=[{kind:kill,step:1,rank:31}]"
    )
    assert spec.parallel.workers == 32


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_NTASKS"])
def test_a_job_launcher_decides_the_ranks(project, monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    spec = project.spec("fault_tolerance.inject=[{kind:kill,step:1,rank:3}]")
    assert spec.fault_tolerance.inject[0].rank == 3


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("mode=predict", ["input", "run_dir"]),
        ("mode=eval run_dir=nowhere", ["run_dir=nowhere (command line)"]),
        ("mode=eval run_dir=.", ["run_dir=. (command line)"]),
        ("mode=export input=t.csv", ["output"]),
        ("mode=inspect", ["input"]),
        ("mode=inspect input=t.csv epochs=2", ["epochs=2 (command line)"]),
    ],
)
def test_what_a_mode_needs(project, line, keys):
    assert sorted(project.problems(line)) == sorted(keys)


def test_commands_that_need_no_run(project):
    assert project.request("mode=predict weights=m.onnx input=t.csv").saved is None
    assert project.spec("mode=export input=a.ckpt output=m.onnx model.hidden=4").model.hidden == [4]
    assert project.request("run_dir=lost checkpoint.mirror=copy").spec.data.path is None
    assert project.request("mode=inspect input=t.csv").saved is None
    assert project.request("mode=export input=t.csv output=m.onnx").spec.run_dir is None


def test_all_problems_come_at_once_with_their_origins(project):
    project.recipe("data: {path: tt.csv}\nmodel: {dropout: 2}\nmicro_batch_size: 64")
    problems = project.problems("+experiment=r optimizer.weight_decy=1")
    assert set(problems) == {
        "model.dropout=2 (recipes/r.yaml)",
        "optimizer.weight_decy (command line)",
        "micro_batch_size=64 (recipes/r.yaml)",
        "data.label",
        "data.path=tt.csv (recipes/r.yaml)",
    }
    assert 'Did you mean "t.csv"?' in problems["data.path=tt.csv (recipes/r.yaml)"]


def test_a_wrong_type_does_not_hide_its_nodes_other_problems(project):
    problems = project.problems(f"{DATA} optimizer={{type:sdg,lr:-1,momentum:0.9}}")
    assert [subject.split("=")[0] for subject in problems] == ["optimizer.type", "optimizer.lr"]


def test_a_bad_value_causes_no_false_conflict(project):
    problems = project.problems(f"{DATA} epochs=x schedule=cosine batch_size=x micro_batch_size=64")
    assert [subject.split("=")[0] for subject in problems] == ["epochs", "batch_size"]
