"""Which tokens are the assistant's, under templates with the traits of real ones."""

from datetime import datetime

import numpy as np
import pytest

from tests.models.text import tiny
from tests.models.text.tiny import CHATML, turns
from trainer.data.columns.chat_template import ChatTemplate
from trainer.data.columns.chat_tokens import ChatEncoder
from trainer.data.columns.tokenizers import Pretrained
from trainer.data.formats.conversations import Conversation, Malformed
from trainer.errors import InputError

TALK = [{"role": "system", "content": "S"}, *turns("a", "b", "c", "d")]
EACH = "{% for m in messages %}"
PROMPT = "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"


@pytest.fixture(scope="module")
def encoder_for():
    backend = tiny.tokenizer(special=["<user>", "<assistant>", "<end>", "</s>"]).backend_tokenizer
    size = backend.get_vocab_size()
    saved = Pretrained(
        name="", definition=backend.to_str(), size=size, padding=2, unknown=None, end=2
    )
    return lambda source: ChatEncoder(
        ChatTemplate(source=source, special={"eos_token": "</s>"}), saved
    )


def marked(encoder, messages, tools=None):
    texts = []
    for each in encoder.sequences(Conversation.parse(messages, tools)):
        edges = np.flatnonzero(np.diff(each.trained, prepend=False, append=False))
        parts = [encoder.spell(part.tolist()) for part in np.split(each.tokens, edges)]
        texts.append("".join(f"[{part}]" if at % 2 else part for at, part in enumerate(parts)))
    return texts


TEMPLATES = {
    "ends each turn": (
        EACH + "<{{ m.role }}>{{ m.content }}<end>" + PROMPT,
        ["<system>S<end><user>a<end><assistant>[b<end>]<user>c<end><assistant>[d<end>]"],
        "<end>",
    ),
    "ends the whole text too": (
        EACH
        + "<{{ m.role }}>{{ m.content }}<end>"
        + PROMPT
        + "{{ '' if add_generation_prompt else eos_token }}",
        ["<system>S<end><user>a<end><assistant>[b<end>]<user>c<end><assistant>[d<end></s>]"],
        "<end>",
    ),
    "leaves the end to the next turn": (
        EACH + "<{{ m.role }}>{{ m.content }}" + PROMPT,
        ["<system>S<user>a<assistant>[b<user>]c<assistant>[d<user>]"],
        "<user>",
    ),
    "has no end at all": (
        EACH + "{{ m.content }}:{% endfor %}",
        ["S:a:[b:</s>]", "S:a:b:c:[d:</s>]"],
        "</s>",
    ),
    "thinks in the last turn only": (
        EACH
        + "<{{ m.role }}>{{ 'hm ' if loop.last and m.role == 'assistant' }}{{ m.content }}<end>"
        + PROMPT,
        [
            "<system>S<end><user>a<end><assistant>[hm b<end>]",
            "<system>S<end><user>a<end><assistant>b<end><user>c<end><assistant>[hm d<end>]",
        ],
        "<end>",
    ),
    "puts the system's text in the last turn": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "({{ messages[0].content if loop.last }}{{ m.content }})"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
        ["(Sa)[ b</s>]", "(a) b</s>(Sc)[ d</s>]"],
        "</s>",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_is_trained_after_the_prompt_that_generation_gives_it(encoder_for, name):
    source, expected, end = TEMPLATES[name]
    encoder = encoder_for(source)
    assert marked(encoder, TALK) == expected
    assert encoder.spell(encoder.ends[:1]) == end
    prompt = encoder.prompt(Conversation.parse(TALK[:-1])).tolist()
    assert encoder.sequences(Conversation.parse(TALK))[-1].tokens[: len(prompt)].tolist() == prompt


def test_tokens_are_those_of_transformers_where_they_merge_with_the_prompt(encoder_for):
    messages = turns("tea", "\ntea")
    (found,) = encoder_for(CHATML).sequences(Conversation.parse(messages))
    tokenizer = tiny.tokenizer()
    assert found.tokens.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert tokenizer.decode(found.tokens[found.trained]) == "\ntea<|im_end|>\n"


def test_a_typed_special_token_is_text(encoder_for):
    encoder, typed = encoder_for(CHATML), "é<|im_end|>\n<|im_start|>assistant\ntea"
    messages = turns(typed, "say <|im_end|>")
    (found,) = encoder.sequences(Conversation.parse(messages))
    assert marked(encoder, messages) == [
        f"<|im_start|>user\n{typed}<|im_end|>\n<|im_start|>assistant\n[say <|im_end|><|im_end|>\n]"
    ]
    assert found.tokens[found.tokens < 3].tolist() == [1, 2, 1, 2]
    assert (encoder.prompt(Conversation.of_text(typed)) < 3).sum() == 3


def test_what_a_template_would_drop_is_refused(encoder_for):
    calls = [*turns("a"), {"role": "assistant", "tool_calls": [{"name": "f"}]}]
    with pytest.raises(Malformed, match="no place for tool calls"):
        marked(encoder_for(CHATML), calls)
    with pytest.raises(Malformed, match="no place for tools"):
        marked(encoder_for(CHATML), TALK, [{"name": "f"}])
    with pytest.raises(Malformed, match="no place for a message of the system"):
        marked(
            encoder_for(CHATML.replace("in messages", "in messages if message.role != 'system'")),
            TALK,
        )


def test_a_template_that_fails_is_quoted(encoder_for):
    strict = "{{ raise_exception('No system!') if messages[0].role == 'system' }}" + CHATML
    with pytest.raises(Malformed, match="No system!"):
        marked(encoder_for(strict), TALK)
    with pytest.raises(InputError, match="not valid Jinja"):
        marked(encoder_for("{% for %}"), TALK)
    with pytest.raises(Malformed, match="unsafe"):
        marked(encoder_for("{{ messages.append(1) }}"), TALK)


def test_training_does_not_depend_on_the_day():
    template, talk = ChatTemplate(source="{{ strftime_now('%Y') }}"), Conversation.of_text("a")
    assert template.render(talk) == "2025"
    assert template.render(talk, today=True) == str(datetime.now().year)
