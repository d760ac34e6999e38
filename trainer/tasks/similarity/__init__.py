"""`task=similarity`: a vector for each text, whose cosines say how well two texts match."""

from trainer.errors import refuse
from trainer.schema.task.base import SupervisedSpec
from trainer.schema.task.similarity import SimilaritySpec
from trainer.signature import DataInfo
from trainer.tasks.base import Task
from trainer.tasks.similarity.positive import PositivePairs
from trainer.tasks.similarity.scored import ScoredPairs


def build(spec: SupervisedSpec, data: DataInfo) -> Task:
    if data.target is None or data.target.kind != "similarity":
        raise refuse("task.type", "similarity needs data=text_pairs.")
    if not isinstance(spec, SimilaritySpec):
        spec = SimilaritySpec.model_construct(**spec.stated())
    return (PositivePairs if data.target.shape else ScoredPairs)(spec, data)
