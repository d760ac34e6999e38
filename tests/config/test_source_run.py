"""The keys that a new run takes from the run in `model.init_from`."""

MORE = "data=text data.path=t.csv model.init_from=a"


def test_more_pretraining_takes_the_sizes_tokenizer_and_context_of_a_decoder(project):
    first = "data=text data.path=t.csv data.tokenizer=some/one data.context=512"
    project.start(f"{first} model=decoder model.width=32 run_dir=a")
    spec = project.request(MORE).spec
    assert (spec.model.type, spec.model.width) == ("decoder", 32)
    assert (spec.data.tokenizer, spec.data.context) == ("some/one", 512)
    longer = project.request(f"{MORE} model=decoder data.context=2048").spec
    assert (longer.model.width, longer.data.context) == (32, 2048)
    assert project.request(f"{MORE} data.label=y").spec.model.type != "decoder"


def test_what_the_model_of_the_run_lacks_is_refused(project):
    project.start("data=text data.path=t.csv model=decoder run_dir=a")
    chat = "data=chat data.path=t.csv model.init_from=a"
    assert project.request(chat).spec.model.type == "decoder"
    assert (
        "export.format=huggingface" in project.problems(f"{chat} model.lora.rank=4")["model.lora"]
    )
    assert "is decoder" in project.problems(f"{chat} model=huggingface")["model.type"]
