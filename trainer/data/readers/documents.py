"""Documents, packed into windows for a language model."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import cast

from trainer.data.columns.base import LabelEncoder
from trainer.data.columns.tokenizers import Characters, Pretrained, make_tokenizer
from trainer.data.columns.tokens import NextToken, TextFeatures
from trainer.data.corpus.packing import PackedWindows, TokenStream
from trainer.data.corpus.selection import Corpus, Documents, divide
from trainer.data.corpus.token_file import DocumentTokenizer, TokenFile, stored_numbers
from trainer.data.corpus.tokenizing import CorpusTokenizer
from trainer.data.examples import Examples, LabelCells, Selection
from trainer.data.formats.documents.files import find_documents
from trainer.data.formats.documents.reading import is_running_text
from trainer.data.holdout import Shares
from trainer.data.readers.base import DataReader, ReadContext, changed_data, changed_text
from trainer.data.sources import Source
from trainer.data.sources.arrays import InputRows
from trainer.data.sources.mixed import mixed
from trainer.data.splits import SPLIT_NAMES, TEST, TRAIN, VALID
from trainer.errors import Problem, refuse
from trainer.schema.data import TextSpec
from trainer.wording import counted

USUAL_VALID_TOKENS = 2**19
"""About the most that a validation set has, unless `data.valid` is set."""


def has_documents(spec: TextSpec) -> bool:
    """Whether a new language model's data is documents, and not one running text."""
    paths = {TRAIN: spec.path, VALID: spec.valid, TEST: spec.test}.items()
    named = ((Path(name), key) for key, name in paths if isinstance(name, str))
    return bool(spec.mix) or not all(is_running_text(path, key) for path, key in named)


class DocumentSet(Examples):
    """The documents of one split, by source. It has no rows: windows are cut as it is encoded."""

    def __init__(self, parts: Sequence[Documents]) -> None:
        self.path, self.parts = parts[0].corpus.path, parts

    def __len__(self) -> int:
        return 0


class DocumentsReader(DataReader[TextSpec, DocumentSet, TextFeatures]):
    """Tokenizes files as it reads them, and holds out whole documents."""

    def __init__(self, spec: TextSpec, context: ReadContext) -> None:
        super().__init__(spec, context)
        self._held_out: list[Documents] = []
        self._valid_is_drawn = False

    def read_training(self) -> dict[str, DocumentSet]:
        self.refuse_cell_keys()
        for role in self.other_roles:
            raise refuse(role, "It is for labelled examples. Documents are held out by their text.")
        if not self.spec.mix:
            return self.read(Path(str(self.spec.path)), TRAIN)
        parts = []
        for key, part in self.spec.parts.items():
            files = find_documents(path := Path(part.path), key, self.notices)
            if len(files) > 1:
                raise refuse(key, f"{path} has held-out parts too. Name its training part alone.")
            parts.append(self._tokenize(files[TRAIN], path, key, part.weight))
        return {TRAIN: DocumentSet(parts)}

    def read(self, path: Path, key: str) -> dict[str, DocumentSet]:
        return {
            split: DocumentSet([self._tokenize(files, path, key, split=split)])
            for split, files in find_documents(path, key, self.notices).items()
        }

    def label_cells(self, examples: DocumentSet) -> LabelCells:
        raise NotImplementedError("the label is in the text")

    def fit_label(self, examples: DocumentSet) -> tuple[LabelEncoder, str]:
        return NextToken(vocabulary=0), "the data is text, with no data.label"

    def select(self, examples: DocumentSet, label: LabelEncoder | None) -> Selection[DocumentSet]:
        return Selection.all_of(examples)

    def hold_out(
        self, whole: Selection[DocumentSet], label: LabelEncoder | None, shares: Shares
    ) -> dict[str, Selection[DocumentSet]]:
        """Hold out of each source by itself."""
        corpora = [part.corpus for part in whole.examples.parts]
        splits: dict[str, list[Documents]] = {}
        for corpus in corpora:
            own = shares
            if self.spec.valid is None and isinstance(shares.valid, float) and shares.valid:
                self._valid_is_drawn = True
                most = _usual_tokens(corpus, corpora) / corpus.tokens
                own = Shares(min(shares.valid, most), shares.test)
            for key, documents in divide(corpus, own, self.spec.split_seed).items():
                splits.setdefault(key, []).append(documents)
        return {key: Selection.all_of(DocumentSet(parts)) for key, parts in splits.items()}

    def preview(self, splits: Mapping[str, Selection[DocumentSet]]) -> None:
        held_out = (chosen.examples for key, chosen in splits.items() if key != TRAIN)
        self._held_out = [part for examples in held_out for part in examples.parts]

    def fit(self, train: Selection[DocumentSet]) -> TextFeatures:
        tokenizer = self._tokenizer
        if isinstance(tokenizer, Characters):
            alphabet = set[str]().union(*(part.corpus.alphabet for part in train.examples.parts))
            tokenizer = tokenizer.model_copy(update={"alphabet": "".join(sorted(alphabet))})
        return TextFeatures(tokenizer=tokenizer, lengths=[self.spec.context], documents=True)

    def encode(
        self,
        chosen: Selection[DocumentSet],
        key: str,
        features: TextFeatures,
        label: LabelEncoder | None,
    ) -> tuple[Source, str]:
        parts = chosen.examples.parts
        corpora = [part.corpus for part in parts]
        windows = [self._windows(part, corpora, key, features) for part in parts]
        if key == TRAIN and len(parts) > 1:
            self._describe_mix(corpora, [len(source) for source, _ in windows])
        return mixed(windows, [corpus.weight for corpus in corpora], training=key == TRAIN)

    def explain_change(
        self, changed: list[str], found: Mapping[str, DocumentSet]
    ) -> Iterator[Problem]:
        if self.spec.mix and TRAIN in changed:
            return iter([changed_data("data.mix", "This gives other text than", "it")])
        return changed_text(changed)

    def open_rows(self, path: Path, key: str, features: TextFeatures) -> InputRows:
        raise refuse(key, "A language model continues a prompt, and has no rows to predict.")

    @cached_property
    def _tokenizer(self) -> DocumentTokenizer:
        """The run's own. For a new run, `characters` lacks its alphabet until it is fitted."""
        if self.fitted:
            return cast(DocumentTokenizer, cast(TextFeatures, self.fitted.features).tokenizer)
        if self.spec.tokenizer in ("auto", "characters"):
            return Characters(alphabet=" ", end=0)
        tokenizer = cast(Pretrained, make_tokenizer(self.spec, []))
        end = tokenizer.padding if tokenizer.end is None else tokenizer.end
        return tokenizer.model_copy(update={"end": end})

    @cached_property
    def _corpus_tokenizer(self) -> CorpusTokenizer:
        return CorpusTokenizer(self.spec, self._tokenizer, self.notices)

    def _tokenize(
        self, files: list[Path], path: Path, key: str, weight: float = 1.0, split: str = TRAIN
    ) -> Documents:
        if self.spec.text and key == TRAIN and all(is_running_text(file, key) for file in files):
            raise refuse("data.text", f"It names a column, and {path.name} is plain text.")
        lone = len(files) == 1 and split == TRAIN and key in self.spec.parts
        chunks = self._corpus_tokenizer.tokenize(files, key, lone=lone)
        documents = tokens = empty = unknown = 0
        alphabet: set[str] = set()
        for header in map(TokenFile.header, chunks):
            documents, tokens = documents + header.documents, tokens + header.tokens
            empty, unknown = empty + header.empty, unknown + header.unknown
            alphabet.update(header.alphabet)
        if not documents:
            raise refuse(key, f"{path} holds no text.")
        name = key if split == TRAIN else f"The {SPLIT_NAMES[split]} part of {key}"
        self.notices.append(
            f"{name}: {counted(documents, 'document')} of {counted(tokens, 'token')} "
            f"in {counted(len(files), 'file')}"
            + (f"; skipped {empty:,} with no text." if empty else ".")
        )
        if unknown:
            self._tell_of_unknown(name, counted(unknown, "token"))
        return Documents(Corpus(key, path, chunks, tokens, alphabet, weight), self.spec.split_seed)

    def _windows(
        self, documents: Documents, corpora: list[Corpus], key: str, features: TextFeatures
    ) -> tuple[Source, str]:
        corpus, context = documents.corpus, features.inputs.length
        tokenizer = cast(DocumentTokenizer, features.tokenizer)
        stream = self._training_stream(documents) if key == TRAIN else TokenStream(documents)
        if stream.tokens < 2:
            found = f"{counted(stream.tokens, 'token')} of {corpus.path.name}"
            raise refuse(corpus.key if key == TRAIN else key, f"It gives {found}; 2 are needed.")
        stride = context if key != TRAIN or self.spec.stride == "auto" else self.spec.stride
        if key == VALID and self._valid_is_drawn:
            # Documents may be whole books. Then windows from all over them are scored.
            stride *= max(1, stream.tokens // max(context, _usual_tokens(corpus, corpora)))
        if isinstance(tokenizer, Characters) and (new := corpus.alphabet - {*tokenizer.alphabet}):
            self._tell_of_unknown(key, counted(len(new), "character"))
        numbers = stored_numbers(tokenizer)
        return PackedWindows(stream, context, stride, numbers, held_out=key != TRAIN), stream.digest

    def _training_stream(self, documents: Documents) -> TokenStream:
        kept = documents.without(self._held_out)
        stream = TokenStream(kept)
        if len(kept.excluded) and (copies := sum(map(len, documents.texts())) - stream.documents):
            told = f"{documents.corpus.key}: left out {counted(copies, 'document')}"
            if not stream.documents:
                raise refuse(documents.corpus.key, "Each of its documents is held out too.")
            self.notices.append(f"{told} that the held-out data has too.")
        return stream

    def _tell_of_unknown(self, name: str, amount: str) -> None:
        self.notices.append(f"{name} has {amount} that the tokenizer does not know.")

    def _describe_mix(self, corpora: list[Corpus], sizes: list[int]) -> None:
        total = sum(corpus.weight for corpus in corpora)
        for corpus, size in zip(corpora, sizes, strict=True):
            share = corpus.weight / total
            self.notices.append(
                f"{corpus.key.removesuffix('.path')} is {100 * share:.3g}% of each batch: "
                f"an epoch goes through it {share * sum(sizes) / size:,.2f} times."
            )


def _usual_tokens(corpus: Corpus, corpora: Sequence[Corpus]) -> int:
    """A source's part of the default validation set."""
    return max(1, round(USUAL_VALID_TOKENS * corpus.weight / sum(each.weight for each in corpora)))
