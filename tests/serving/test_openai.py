"""A served fine-tune, through OpenAI's own client."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.launcher import train
from tests.models.text import tiny
from trainer.generation.writer import Answer
from trainer.serving.writing import StopFinder

openai = pytest.importorskip("openai")

GENERATE = "generate.tokens=12", "generate.temperature=0"
CHATS = [tiny.turns("say cat"), tiny.turns("say dog", "dog", "and now a much longer word")]


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    home = tmp_path_factory.mktemp("chat")
    tiny.save_llama(home / "llama")
    tiny.write_lines(home / "chats.jsonl", tiny.conversations())
    words = "data.path=chats.jsonl", "model.name=./llama", "model.lora.rank=2", "steps=2"
    train(*words, "~callbacks.sample_answers", "run_dir=sft", cwd=home)
    return home / "sft"


@pytest.fixture(scope="module")
def server(run_dir, serving):
    with serving(run_dir, *GENERATE) as server:
        yield server


@pytest.fixture
def client(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", http_client=direct) as client:
        yield client


def streamed(client, messages, **options):
    chunks = list(
        client.chat.completions.create(model="sft", messages=messages, stream=True, **options)
    )
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason
    return "".join(chunk.choices[0].delta.content for chunk in chunks)


def test_a_streamed_conversation_has_the_answers_of_predict(run_dir, server, client):
    tiny.write_lines(run_dir.parent / "asked.jsonl", [{"messages": chat} for chat in CHATS])
    words = "mode=predict", "run_dir=sft", "input=asked.jsonl", "output=out.jsonl", *GENERATE
    train(*words, cwd=run_dir.parent)
    lines = (run_dir.parent / "out.jsonl").read_text().splitlines()
    expected = [json.loads(line)["prediction"] for line in lines]
    assert all(expected)
    with ThreadPoolExecutor(6) as clients:
        assert list(clients.map(lambda chat: streamed(client, chat), CHATS * 3)) == expected * 3
    served = server.predict([{"messages": chat} for chat in CHATS])
    assert [row["prediction"] for row in served] == expected

    conversation = tiny.turns("say cat", expected[0], "again")
    whole = client.chat.completions.create(model="sft", messages=conversation)
    assert whole.choices[0].message.content == streamed(client, conversation)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + 12 > 12
    assert [model.id for model in client.models.list()] == ["sft"]


def test_a_completion_is_sampled_by_its_seed_and_ends_at_a_stop(client):
    def text(**options):
        response = client.completions.create(model="sft", prompt="say", max_tokens=30, **options)
        return response.choices[0].text

    drawn = text(temperature=1, seed=1)
    assert drawn == text(temperature=1, seed=1) != text(temperature=1, seed=2)
    assert text(temperature=1, top_p=1e-6) == text()
    assert text(temperature=1, seed=1, stop=drawn[5:7]) == drawn[: drawn.index(drawn[5:7])]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"n": 2}, "n: "),
        ({"tools": []}, "tools: This server does not support it"),
        ({"max_tokens": 10**5}, "serve.max_tokens"),
        ({"messages": [{"role": "usr", "content": "x"}]}, "usr"),
        ({"messages": tiny.turns("x " * 5000)}, "the model sees 128"),
    ],
)
def test_what_cannot_be_honoured_is_refused(client, options, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        client.chat.completions.create(**{"model": "sft", "messages": CHATS[0]} | options)


def test_null_is_no_setting_and_half_a_character_is_refused(server):
    chat, half = "/v1/chat/completions", "cut \ud83d"
    assert server.ask(chat, {"messages": CHATS[0], "tools": None, "logit_bias": None})[0] == 200
    for route, body in [
        (chat, {"messages": tiny.turns(half)}),
        ("/v1/completions", {"prompt": half}),
        ("/predict", {"rows": [{"prompt": "a", half: 1}]}),
    ]:
        status, answer = server.ask(route, body)
        assert status in (400, 422) and "half of a character" in answer["error"]["message"]


def test_a_stop_is_found_however_the_text_is_cut():
    chance = random.Random(0)
    for _ in range(300):
        pieces = ["".join(chance.choices("ab", k=chance.randint(0, 3))) for _ in range(6)]
        stop, passed = "".join(chance.choices("ab", k=3)), ""
        finder = StopFinder([stop])
        for at, text in enumerate(pieces, start=1):
            piece = finder.passed(Answer(text, "length" if at == len(pieces) else None, at))
            passed += piece.text
            if piece.finish:
                break
        assert passed == "".join(pieces).partition(stop)[0]
