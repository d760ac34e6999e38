"""The stateless shuffle, and sources that are blended by weight."""

import random

import numpy as np
import pytest

from trainer.data.sources.arrays import ArraySource
from trainer.data.sources.mixed import mixed
from trainer.data.sources.shuffle import shuffled
from trainer.engine.order import PADDING, Division, batch_of, plan_passes
from trainer.engine.timeline import Timeline
from trainer.schema.interval import Interval


def blend(sizes, weights, training=True):
    """Example `k` of source `s` is the pair `(s, k)`."""
    pairs = (np.stack([np.full(n, at), np.arange(n)], axis=1) for at, n in enumerate(sizes))
    parts = [(ArraySource({"inputs": each}, each[:, 1] + 1), "") for each in pairs]
    return mixed(parts, weights, training=training)


@pytest.mark.parametrize("count", [1, 2, 3, 63, 64, 65, 1000, 4097])
def test_each_pass_is_another_permutation(count):
    passes = shuffled(5, 0, count, np.arange(3 * count)).reshape(3, count)
    assert (np.sort(passes) == np.arange(count)).all()
    if count > 60:
        assert len({*map(tuple, passes), tuple(shuffled(6, 0, count, np.arange(count)))}) == 4
        assert abs(np.corrcoef(passes[0], np.arange(count))[0, 1]) < 4 / count**0.5


def test_the_order_is_a_contract_and_needs_no_array_of_the_examples():
    far = np.array([0, 1, 10**15])
    assert shuffled(0, 0, 10**12, far).tolist() == [739066373353, 150878250831, 60092146128]


@pytest.mark.parametrize("seed", range(8))
def test_every_stretch_has_each_sources_share_and_no_source_repeats_early(seed):
    draw = random.Random(seed)
    sizes = [draw.randint(1, 90) for _ in range(draw.randint(1, 5))]
    weights = np.array([draw.uniform(0.05, 3) for _ in sizes])
    mix, _ = blend(sizes, weights.tolist())
    for start in (0, 10**14):
        sources, rows = mix.take(mix.order(seed, start + np.arange(2000)))["inputs"].T
        for at, size in enumerate(sizes):
            due = np.arange(1, 2001) * weights[at] / weights.sum()
            assert np.abs(np.cumsum(sources == at) - due).max() <= len(sizes)
            own = rows[sources == at]
            for first in range(0, 0 if start else len(own), size):
                assert len(set(one_pass := own[first : first + size])) == len(one_pass)


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_a_step_has_the_same_examples_on_any_number_of_ranks(ranks):
    mix, _ = blend([40, 7], [1, 2])
    timeline = Timeline(len(mix), 10, Interval(3, "epochs"), order=mix.order)
    division = Division.of(10, 2, ranks, fixed=False)
    for step in range(1, timeline.last_step + 1):
        plans = (plan_passes(3, timeline, division, r, range(step, step + 1)) for r in range(ranks))
        taken = np.concatenate([rows[keys != PADDING] for rows, keys in plans])
        assert taken.tolist() == batch_of(3, timeline, step).tolist()


def test_a_held_out_mix_is_a_fixed_sample_by_weight():
    sample, _ = blend([90, 10], [1, 1], training=False)
    sources, rows = sample.take(slice(None))["inputs"].T
    assert np.bincount(sources).tolist() == [50, 50]
    assert len(set(rows[sources == 0])) == 50 and set(np.bincount(rows[sources == 1])) == {5}
    assert sample.locate(slice(None)).lines.tolist() == (rows + 1).tolist()
    assert (sample.arrays["inputs"][:, 1] == rows).all()


def test_only_the_ratio_of_the_weights_counts():
    digests = [blend([3, 3], weights)[1] for weights in ([3, 1], [0.75, 0.25], [1, 3])]
    assert digests[0] == digests[1] != digests[2]
