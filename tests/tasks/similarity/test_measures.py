"""The losses and metrics of similarity, against other libraries and naive accounts."""

import math
import random

import pytest
import torch
from scipy import stats

from trainer.errors import InputError
from trainer.schema.task.similarity import SimilaritySpec
from trainer.signature import INPUTS, TARGET, WEIGHT, DataInfo, Target
from trainer.tasks import build_task
from trainer.tasks.losses import example_losses
from trainer.tasks.scoring import Scores, score_batch, summarize


def task_of(texts=0, **options):
    """For scored pairs, or for positive ones with so many texts in a row."""
    target = Target("similarity", shape=(texts,) if texts else ())
    return build_task(SimilaritySpec(**options), DataInfo({}, target, WEIGHT))


def vectors_of(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def batch_of(vectors, targets, weights=None):
    batch = {INPUTS: torch.zeros(len(vectors), 1, vectors.shape[1]), TARGET: targets}
    return batch if weights is None else batch | {WEIGHT: weights}


def loss_of(task, vectors, targets, weights=None):
    batch = batch_of(vectors, targets, weights)
    sums, counts, _ = example_losses(task, vectors.flatten(0, 1), batch)
    return sums.sum() / counts.sum()


def measure(task, vectors, targets, weights=None, chunk=7):
    batch = batch_of(vectors, targets, weights)
    scores = [
        score_batch(task, vectors[rows].flatten(0, 1), {n: t[rows] for n, t in batch.items()})
        for rows in torch.arange(len(vectors)).split(chunk)
    ]
    return summarize(task, Scores(torch.cat([each.rows for each in scores]), scores[0].sums))


@pytest.mark.parametrize(
    ("loss", "texts", "theirs"),
    [
        ("cosent", 0, "CoSENTLoss"),
        ("mse", 0, "CosineSimilarityLoss"),
        ("contrastive", 2, "MultipleNegativesRankingLoss"),
        ("contrastive", 4, "MultipleNegativesRankingLoss"),
    ],
)
def test_losses_and_gradients_are_those_of_sentence_transformers(loss, texts, theirs, monkeypatch):
    from sentence_transformers.sentence_transformer import losses

    monkeypatch.setattr("trainer.tasks.similarity.base._COMPARISONS_AT_ONCE", 100)
    task, vectors = task_of(texts, loss=loss), vectors_of(24, texts or 2, 6).float()
    scores = (vectors_of(24, seed=1).sigmoid() * 5).round().float() / 5
    targets = torch.arange(24 * texts).view(24, texts) if texts else scores
    ours = loss_of(task, vectors.requires_grad_(), targets)
    expected = getattr(losses, theirs)(None).compute_loss_from_embeddings(
        [*vectors.unbind(1)], scores
    )
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, vectors) for each in (ours, expected)))
    # In evaluation a split is one batch, whatever its chunks.
    assert measure(task, vectors.detach(), targets)["loss"] == pytest.approx(ours.item(), rel=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_correlations_are_scipys_and_weights_count_as_copies(seed):
    vectors, scores = vectors_of(40, 2, 3, seed=seed), (vectors_of(40, seed=seed + 9) * 2).round()
    vectors[30:] = vectors[:10]  # ties on both sides
    weights = (vectors_of(40, seed=seed + 5).abs() * 2).round()
    cosines = torch.cosine_similarity(*vectors.unbind(1))
    for given in (None, weights):
        copies = 1 if given is None else weights.long()
        both = cosines.repeat_interleave(copies), scores.repeat_interleave(copies)
        found = measure(task_of(), vectors, scores, given)
        assert found["spearman"] == pytest.approx(stats.spearmanr(*both).statistic, abs=1e-12)
        assert found["pearson"] == pytest.approx(stats.pearsonr(*both).statistic, abs=1e-12)


def test_the_report_lists_the_pair_furthest_from_the_line():
    found = torch.linspace(0, 1, 30, dtype=torch.float64)
    scores = (2 * found - 1).index_fill(0, torch.tensor(7), 1)
    first, *_ = task_of().diagnose(torch.stack([found, scores, found * 0 + 1], dim=1))["worst"]
    line = stats.linregress(found, scores)
    predicted = pytest.approx(line.intercept + line.slope * 7 / 29)
    assert first == {"row": 7, "true": 1, "predicted": predicted}


def test_only_squared_error_has_a_baseline_loss():
    labels, none = {TARGET: torch.tensor([0, 0.5, 1])}, {"spearman": 0, "pearson": 0}
    assert task_of().trivial_metrics(labels) == none
    assert task_of(loss="mse").trivial_metrics(labels) == none | {"loss": pytest.approx(1.25 / 3)}


def test_undefined_correlations_are_null():
    vectors, scores = vectors_of(9, 2, 3), torch.arange(9.0)
    broken = vectors.clone().index_fill_(0, torch.tensor(4), math.nan)
    for given in ((vectors, scores * 0 + 0.1), (vectors[[0] * 9], scores), (broken, scores)):
        found = measure(task_of(), *given)
        assert (found["spearman"], found["pearson"]) == (None, None)


def test_the_similarity_is_mindspores_cosine():
    """The values are the upper triangle of `mindspore.train.CosineSimilarity` in 2.7.0."""
    rows = torch.tensor([[1, 3, 4, 7], [2, 4, 2, 5], [3, 1, 5, 8], [-2, 0.5, -1, 0.25]])
    theirs = [0.94025615, 0.95162452, -0.13776934, 0.86146098, -0.17044536, -0.37063963]
    pairs = torch.triu_indices(4, 4, 1).T[:, None]
    answers = task_of().answer(lambda tokens: rows[tokens[:, 0]], {INPUTS: pairs})
    assert answers["similarity"].tolist() == pytest.approx(theirs, abs=2e-7)


def naive_negatives(texts, weights, row):
    """The places of the true negatives of a row's first text."""
    first = texts[row][0]
    matches = {first} | {text for a, b, *_ in texts if first in (a, b) for text in (a, b)}
    return [
        (other, side)
        for other, own in enumerate(texts)
        for side, text in enumerate(own)
        if side and weights[other] and text >= 0 and text not in matches
    ]


@pytest.mark.parametrize("seed", range(20))
def test_no_match_of_a_text_is_its_negative(seed):
    draw = random.Random(seed)
    texts = [[draw.randrange(12), draw.randrange(12), draw.randrange(-1, 12)] for _ in range(9)]
    weights = [1, *(draw.choice([0, 1, 2]) for _ in texts[1:])]
    vectors = torch.nn.functional.normalize(vectors_of(12, 5, seed=seed), dim=1)[
        torch.tensor(texts)
    ]
    losses, reciprocals = [], []
    for row in range(9):
        places = naive_negatives(texts, weights, row)
        own, *others = (float(vectors[row, 0] @ vectors[at]) for at in [(row, 1), *places])
        losses.append(math.log(sum(math.exp(20 * (cosine - own)) for cosine in [own, *others])))
        ahead = {texts[a][b] for (a, b), cosine in zip(places, others, strict=True) if cosine > own}
        reciprocals.append(1 / (1 + len(ahead)))

    def mean(values):
        return pytest.approx(
            sum(v * w for v, w in zip(values, weights, strict=True)) / sum(weights)
        )

    task = task_of(3, metrics=["mrr", "recall_at_2"])
    given = vectors, torch.tensor(texts), torch.tensor(weights)
    found = measure(task, *given, chunk=2)
    assert loss_of(task, *given).item() == mean(losses)
    assert found["mrr"] == mean(reciprocals)
    assert found["recall_at_2"] == mean([each >= 0.5 for each in reciprocals])


def test_one_vector_for_all_scores_as_chance_does():
    task, texts = task_of(2), torch.arange(40).view(20, 2)
    mrr = sum(1 / rank for rank in range(1, 21)) / 20
    chance = {"loss": math.log(20), "recall_at_1": 1 / 20, "recall_at_10": 1 / 2, "mrr": mrr}
    assert task.trivial_metrics({TARGET: texts}) == pytest.approx(chance)
    assert measure(task, torch.eye(3)[0].expand(20, 2, 3), texts) == pytest.approx(chance)


@pytest.mark.parametrize("texts", [0, 2])
def test_a_batch_with_nothing_to_compare_has_no_gradient(texts):
    vectors = vectors_of(4, 2, 3).requires_grad_()
    loss = loss_of(task_of(texts), vectors, torch.ones(4, 2) if texts else torch.ones(4))
    assert loss == 0 and not torch.autograd.grad(loss, vectors)[0].any()


@pytest.mark.parametrize(
    ("texts", "options", "key"),
    [
        (2, {"loss": "cosent"}, "task.loss"),
        (0, {"loss": "contrastive"}, "task.loss"),
        (2, {"metrics": ["spearman"]}, "task.metrics"),
        (0, {"loss": "mse", "scale": 5.0}, "task.scale"),
        (0, {"label_smoothing": 0.1}, "task.label_smoothing"),
    ],
)
def test_keys_that_do_not_suit_the_pairs_are_refused(texts, options, key):
    with pytest.raises(InputError) as caught:
        task_of(texts, **options)
    assert [problem.subject for problem in caught.value.problems] == [key]
