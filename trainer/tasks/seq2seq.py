"""`task=seq2seq`: each token of an answer, from a prompt and the answer's earlier tokens."""

from trainer.schema.task.base import SupervisedSpec
from trainer.signature import DataInfo
from trainer.tasks.base import Task
from trainer.tasks.language_model import LanguageModel
from trainer.tasks.token_task import BLEU, CHRF


class Seq2Seq(LanguageModel):
    """A language model whose targets are another text than its inputs."""

    name = "seq2seq"

    def default_metrics(self) -> list[str]:
        return [BLEU, CHRF]


def build(spec: SupervisedSpec, data: DataInfo) -> Task:
    return Seq2Seq(spec, data)
