"""Fine-tunes a tagger with transformers' own Trainer, as the peer of `task=tagging`.

    python benchmarks/tagging_peer.py wnut17    # has train.conll, dev.conll and test.conll

It needs the extra `bench`. The defaults are the usual ones for tagging with DistilBERT: two epochs
of batches of 16 at a rate of 2e-5, with each word's tag on its first piece. It runs on the CPU in
mixed precision, and seqeval scores the last weights. It shares no code with `train`.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import transformers
from seqeval.metrics import f1_score

IGNORED = -100

Sentence = list[list[str]]


def read(path: Path) -> list[Sentence]:
    """Read the sentences of a file with a word and its tag on each line."""
    sentences: list[Sentence] = [[]]
    for line in path.read_text(encoding="utf-8").split("\n"):
        if line.strip():
            sentences[-1].append(line.split("\t"))
        else:
            sentences.append([])
    return [sentence for sentence in sentences if sentence]


def encode(sentence: Sentence, tokenizer: Any, tags: list[str]) -> dict[str, Any]:
    pieces = tokenizer([word for word, _ in sentence], is_split_into_words=True, truncation=True)
    words = pieces.word_ids()
    labels = [
        IGNORED if word in (None, before) else tags.index(sentence[word][1])
        for word, before in zip(words, [None, *words], strict=False)
    ]
    return {**pieces, "labels": labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--fp32", action="store_true", help="for a processor without bfloat16")
    parser.add_argument("--seed", type=int, default=42)
    options = parser.parse_args()

    files = {name: read(options.folder / f"{name}.conll") for name in ("train", "dev", "test")}
    tags = sorted({tag for file in files.values() for sentence in file for _, tag in sentence})
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    splits = {name: [encode(s, tokenizer, tags) for s in file] for name, file in files.items()}

    def entity_f1(output: Any) -> dict[str, float]:
        rows = list(zip(output.predictions.argmax(-1), output.label_ids, strict=True))
        truth = [[tags[n] for n in labels[labels != IGNORED]] for _, labels in rows]
        guesses = [[tags[n] for n in guess[labels != IGNORED]] for guess, labels in rows]
        return {"entity_f1": f1_score(truth, guesses)}

    transformers.set_seed(options.seed)
    network = transformers.AutoModelForTokenClassification
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            learning_rate=options.lr,
            per_device_train_batch_size=16,
            per_device_eval_batch_size=16,
            num_train_epochs=options.epochs,
            weight_decay=0.01,
            bf16=not options.fp32,
            use_cpu=True,
            save_strategy="no",
            seed=options.seed,
            report_to=[],
        )
        trainer = transformers.Trainer(
            network.from_pretrained(options.model, num_labels=len(tags)),
            arguments,
            transformers.DataCollatorForTokenClassification(tokenizer),
            train_dataset=splits["train"],
            compute_metrics=entity_f1,
        )
        began = time.perf_counter()
        trainer.train()
        scores = {n: trainer.evaluate(splits[n])["eval_entity_f1"] for n in ("dev", "test")}
    times = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time()}
    print(json.dumps({"entity_f1": scores, **times}))


if __name__ == "__main__":
    main()
