"""Tiny pretrained models with the traits of real ones, and plans whose weights seem trained."""

import json

import torch

from tests.models.text.samples import plan_of
from trainer.generation.prompts import Prompter
from trainer.generation.writer import Writer

SPECIAL = ["<s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TOKENS = {"vocab_size": 272, "max_position_embeddings": 96, "bos_token_id": 0, "pad_token_id": 3}
ARCHITECTURES = {
    "llama": {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "gemma2": {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 6},
    "mixtral": {"num_key_value_heads": 1, "num_local_experts": 2, "num_experts_per_tok": 1},
    "mamba": {"state_size": 4},
}
CHATS = ("data.path=chats.jsonl", "data.valid=0.25")
STORY = ("data.path=story.txt", "data.context=16")


def save_models(folder):
    """Chat models in bfloat16, with a start token, spare rows and a penalty of their own."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    roles = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, **roles
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for kind, own in ARCHITECTURES.items():
            settings = SIZES | TOKENS | own | {"eos_token_id": 3, "initializer_range": 0.3}
            config = transformers.AutoConfig.for_model(kind, **settings)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.generation_config.update(eos_token_id=[3, 1], repetition_penalty=1.5)
            model.save_pretrained(folder / kind)
            tokenizer.save_pretrained(folder / kind)
        vit = transformers.ViTConfig(**SIZES, image_size=16, patch_size=8, num_labels=7)
        transformers.ViTForImageClassification(vit).save_pretrained(folder / "vit")


def write_chats(folder):
    """Each of four questions comes in many forms, and has one answer."""
    answers = {"a": "one", "b": "two", "c": "six", "d": "ten"}
    rows = [
        {"prompt": f"{'so ' * (at % 3)}{at} {letter}?", "completion": answer}
        for at in range(10)
        for letter, answer in answers.items()
    ]
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@torch.no_grad()
def tuned(*words):
    """A plan whose trainable weights and batch statistics have moved, in evaluation mode."""
    plan, generator = plan_of(*words), torch.Generator().manual_seed(0)
    statistics = [buffer for name, buffer in plan.model.named_buffers() if "running_mean" in name]
    for tensor in (*(p for p in plan.model.parameters() if p.requires_grad), *statistics):
        tensor += 0.2 * torch.randn(tensor.shape, generator=generator)
    plan.model.eval()
    return plan


def writer_of(plan, cached=True):
    kind = plan.spec.model.type if cached else "custom"
    prompter = Prompter(plan.dataset.preprocessing)
    return Writer(prompter, kind, plan.model, plan.task, torch.device("cpu"))
