"""The column names by which a table is known to hold conversations."""

from collections.abc import Iterable

from trainer.data.spelling import name_key

# In each list, the first that a table has is taken.
MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input")
RESPONSES = ("completion", "output", "response", "answer", "solution")
SYSTEMS = ("system", "system_prompt", "system_message")
CHOSEN, REJECTED = ("chosen", "chosen_response"), ("rejected", "rejected_response")

ADDITIONS = ("input", "context", "passage", "choices", "options")
"""Every one of these follows the prompt in the user's turn, as do the other `PROMPTS`."""
ALL_NAMES = (*MESSAGES, *PROMPTS, *RESPONSES, *SYSTEMS, *CHOSEN, *REJECTED, *ADDITIONS)


def names_chats(columns: Iterable[str]) -> bool:
    """Whether columns of these names hold conversations, answers to prompts, or pairs."""
    keys = set(map(name_key, columns))

    def has(names: Iterable[str]) -> bool:
        return not keys.isdisjoint(map(name_key, names))

    return has(MESSAGES) or (has(CHOSEN) and has(REJECTED)) or (has(PROMPTS) and has(RESPONSES))
