"""Merging a parallel MindSpore job's folder of `rank_N/`."""

import json
import math
import random
import shutil
import tracemalloc
import weakref
import zlib

import numpy as np
import pytest
import safetensors.numpy

from tests.interchange.ckpt_bytes import encrypted, entry, with_crc
from tests.interchange.rank_folders import (
    NAME,
    Cut,
    bits,
    ckpt,
    deal,
    number,
    numbers,
    save,
    strategy_bytes,
    strategy_json,
)
from tests.support import shared
from trainer.checkpoint.inputs import DamagedSource, KeyFile
from trainer.errors import InputError
from trainer.export.formats import WEIGHT_FORMATS
from trainer.interchange.mindspore.ranks.slices import Slices
from trainer.interchange.mindspore.ranks.strategy import StrategyPath
from trainer.interchange.sources import open_source

CUTS = {"w": Cut([2, 2], [0, -1]), "b": Cut([2, 2], [-1])}
"""Ranks 0 and 2 hold the upper half of `w`, and 1 and 3 the lower."""
WHOLES = {
    "w": np.arange(12, dtype=np.float32).reshape(4, 3),
    "b": np.float32([1, np.nan, 0]),
    "global_step": np.int32([60]),
}


def read(path, strategy=None, key=None):
    key_file = KeyFile(key and str(key))
    return open_source(path, key_file, strategy=StrategyPath(strategy and str(strategy)))


@pytest.fixture
def merge(tmp_path):
    """Save ranks and a strategy, given as cuts or as a file's bytes, and open them."""

    def merge(ranks, strategy=CUTS, **saving):
        shutil.rmtree(tmp_path / "job", ignore_errors=True)
        content = strategy_bytes(strategy) if isinstance(strategy, dict) else strategy
        file = tmp_path / f"strategy.{'json' if content.startswith(b'{') else 'ckpt'}"
        file.write_bytes(content)
        return read(save(tmp_path / "job", ranks, **saving), file)

    return merge


@pytest.fixture
def ranks():
    return deal(WHOLES, CUTS)


def shapes(wholes):
    return {name: whole.shape for name, whole in wholes.items()}


def test_the_reference_cases_give_the_expected_bytes():
    folder = shared("mindspore/sliced")
    cases = [(c["folder"], c["strategy"]) for c in json.loads((folder / "index.json").read_text())]
    assert len(cases) == 6
    for name, strategy in [*cases, ("pipeline", "strategies")]:
        job = folder / name
        expected = safetensors.numpy.load_file(job / "expected.safetensors")
        assert bits(read(job, job / strategy).tensors) == bits(expected), name
        with pytest.raises(InputError, match=r"Name its file or folder: strategy=.*strategy\."):
            read(job)
        for file in job.glob("rank_*/*"):
            with pytest.raises(InputError, match="it is a part"):
                read(file)


def random_tensor(rng, size, stage):
    """A random layout over `size` ranks, and a shape that it can cut."""
    matrix, left = [], size
    for _ in range(rng.integers(3)):
        matrix.append(int(rng.choice([n for n in range(1, left + 1) if left % n == 0])))
        left //= matrix[-1]
    matrix.append(left)
    choices = [*range(len(matrix)), -1, -1, -1]
    cut = Cut(matrix, rng.permutation(choices)[: rng.integers(1, 5)].tolist(), stage=stage)
    parts = [1 if axis == -1 else matrix[-1 - axis] for axis in cut.tensor_map]
    sharers = size // math.prod(parts)
    cut.shard = int(rng.choice([0, -1, *(n for n in range(1, sharers + 1) if sharers % n == 0)]))
    pieces = sharers if cut.shard == -1 else cut.shard or 1
    shape = [count * int(rng.integers(1, 4)) for count in parts]
    shape[0] *= pieces
    if parts[0] > 1 and rng.random() < 0.4:
        heights = rng.permutation([1, *rng.integers(0, 4, parts[0] - 1)])
        cut.rows = tuple(pieces * int(height) for height in heights)
        shape[0] = sum(cut.rows)
    return cut, shape


def random_job(rng):
    size, stages = int(rng.choice([1, 2, 3, 4, 6, 8, 12])), int(rng.integers(1, 4))
    wholes, cuts = {"global_step": np.int32([7])}, {}
    for index in range(stages * 3):
        name = f"layer{index}.weight"
        cuts[name], shape = random_tensor(rng, size, index % stages)
        dtype = np.dtype(rng.choice(["float16", "float32", "float64", "int64", "uint16"]))
        content = rng.bytes(math.prod(shape) * dtype.itemsize)
        wholes[name] = np.frombuffer(content, dtype).reshape(shape)
    return wholes, cuts, stages


def write_random_strategy(rng, folder, wholes, cuts, stages):
    """As JSON or not, and as a union or a folder with a file for each stage."""
    is_json, is_union = rng.random(2) < 0.5
    files = [{n: cut for n, cut in cuts.items() if cut.stage == at} for at in range(stages)]
    sizes = shapes(wholes)
    if is_union:
        files = [{f"{cut.stage}-{name}": cut for name, cut in cuts.items()}]
        sizes = {f"{cut.stage}-{name}": sizes[name] for name, cut in cuts.items()}
    folder.mkdir(parents=True)
    for stage, own in enumerate(files):
        file = folder / f"s{stage}.{'json' if is_json else 'ckpt'}"
        file.write_bytes(
            strategy_json(own, sizes, stage) if is_json else strategy_bytes(own, stage)
        )
    return file if is_union else folder


@pytest.mark.parametrize("seed", range(6))
def test_random_layouts_merge_exactly_and_a_lost_slice_is_missed(seed, tmp_path):
    rng = np.random.default_rng(seed)
    for trial in range(20):
        wholes, cuts, stages = random_job(rng)
        home, is_thinned = tmp_path / str(trial), trial % 2
        strategy = write_random_strategy(rng, home / "s", wholes, cuts, stages)
        ranks = deal(wholes, cuts, rng if is_thinned else None)
        assert bits(read(save(home / "job", ranks), strategy).tensors) == bits(wholes), cuts
        if is_thinned:
            lost = rng.choice([rank for rank, held in enumerate(ranks) if len(held) > 1])
            del ranks[lost][name := rng.choice(sorted(ranks[lost].keys() & cuts))]
            with pytest.raises(InputError, match=rf"{name} is missing|is missing of {name}"):
                read(save(home / "job", ranks), strategy)


def test_uneven_parts_go_to_their_first_rows(merge):
    cuts = {"w": Cut([2], [0, -1], rows=(1, 3), first_rows=(3, 0))}
    source = merge([{"w": WHOLES["w"][3:]}, {"w": WHOLES["w"][:3]}], cuts)
    assert bits(source.tensors) == bits({"w": WHOLES["w"]})


def test_a_save_on_failure_has_one_replica_and_each_ranks_number(tmp_path, ranks):
    for rank in (1, 2):
        held = ranks[rank] | {"cur_rank": np.int64(rank), "note": "kept"}
        save(tmp_path / "job", [None] * rank + [held], f"ttp_rank_{rank}-3_20.ckpt")
    (strategy := tmp_path / "s.ckpt").write_bytes(strategy_bytes(CUTS))
    source = read(tmp_path / "job", strategy)
    assert (bits(source.tensors), source.metadata) == (bits(WHOLES), {"note": "kept"})
    (tmp_path / "job/rank_2").rename(tmp_path / "job/rank_0")
    with pytest.raises(InputError, match="cur_rank says that rank 2 saved it"):
        read(tmp_path / "job", strategy)


def test_a_missing_slice_is_refused_with_the_ranks_that_hold_it(merge, ranks):
    with pytest.raises(InputError, match=r"slice of w is missing.* one of rank_1, rank_3"):
        merge([ranks[0], None, ranks[2], None])


def test_only_the_optimizers_entries_may_be_left_out_and_only_together(merge, ranks):
    cuts = CUTS | {f"{kind}.{n}": CUTS[n] for n in CUTS for kind in ("adam_m", "accu_grads")}
    assert bits(merge(ranks, cuts).tensors) == bits(WHOLES)
    assert bits(merge(ranks[:2], cuts).tensors) == bits(WHOLES)
    with pytest.raises(InputError, match=r"Every slice is missing of adam_m\.w,"):
        merge([held | {"adam_m.b": held["b"]} for held in ranks], cuts)
    with pytest.raises(InputError, match="Every slice is missing of other,"):
        merge(ranks, CUTS | {"other": CUTS["b"]})
    del ranks[1]["b"]  # With no copies, they may have been in the ranks that are gone.
    with pytest.raises(InputError, match=r"Every slice is missing of adam_m\.w,"):
        merge(ranks[:2], cuts)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w": np.zeros((2, 3), np.float32)}, "copies of w in rank_1 and rank_3 differ"),
        ({"b": np.float32([1, np.nan, -0.0])}, "copies of b in rank_0 and rank_3 differ"),
        ({"unlisted": np.int8([2])}, "copies of unlisted in rank_0 and rank_3 differ"),
        ({"note": "b"}, "copies of note in rank_0 and rank_3 differ"),
        ({"global_step": np.int32([59])}, "60 in rank_0, rank_1, rank_2; global_step 59 in rank_3"),
        ({"step_num": np.int64(19)}, "different steps.* step_num 19 in rank_3"),
        ({"w": np.ones((3, 3), np.float32)}, r"w is F32 \[3, 3\] in rank_3.* F32 \[2, 3\]"),
        ({"w": np.ones((2, 3), np.int32)}, r"w is I32 \[2, 3\] in rank_3"),
        ({"w": np.ones(6, np.float32)}, r"w is F32 \[6\] in rank_3, but its tensor map"),
    ],
)
def test_a_rank_that_does_not_agree_is_refused(merge, ranks, change, message):
    more = {"unlisted": np.int8([1]), "note": "a", "step_num": np.int64(20)}
    ranks = [held | more for held in ranks]
    merge(ranks)
    with pytest.raises(InputError, match=message):
        merge([*ranks[:3], ranks[3] | change])


def test_the_newest_save_is_found_by_number_and_must_be_every_ranks(tmp_path, ranks):
    job, strategy = tmp_path / "job", tmp_path / "s.ckpt"
    strategy.write_bytes(strategy_bytes(CUTS))
    older = deal(WHOLES | {"w": WHOLES["w"] + 1}, CUTS)
    for name in ("net-9_99.ckpt", "net-10_9.ckpt"):
        save(job, older, name)
    save(job, ranks, "net-10_10.ckpt")
    (job / "rank_0/net-graph.meta").write_text("no checkpoint")
    shutil.copy(strategy, job / "rank_0")
    assert bits(read(job, job).tensors) == bits(WHOLES)
    (job / "rank_1/net-10_10.ckpt").unlink()
    with pytest.raises(InputError, match=r"different steps.* epoch 10, step 9 in rank_1"):
        read(job, strategy)
    for name in ("net_1-1_5.ckpt", "net-10_10_breakpoint.ckpt", "best.ckpt"):
        save(job, ranks[:1], name)
        with pytest.raises(InputError, match=f"which is the newest: .*{name}"):
            read(job, strategy)
        (job / "rank_0" / name).unlink()


def test_whole_tensors_of_an_integrated_save_are_not_joined(merge):
    wholes = WHOLES | {"zeros": np.zeros(4, np.float32)}
    cuts = CUTS | {"zeros": Cut([4], [0])}
    source = merge([wholes] * 4, cuts)
    assert bits(source.tensors) == bits(wholes)
    assert "integrated_save" in source.description
    assert bits(merge([wholes], strategy_json(cuts, shapes(wholes))).tensors) == bits(wholes)
    # Slices of zeros are alike too.
    assert bits(merge(deal(wholes, cuts), cuts).tensors) == bits(wholes)


def test_slices_that_may_be_whole_tensors_need_the_shapes_of_json(merge):
    varied = np.arange(8, dtype=np.float32)
    for whole, cut, others in [
        (np.zeros(4, np.float32), Cut([4], [0]), {}),
        (np.tile(varied, 4), Cut([4], [0]), CUTS),
        (varied.reshape(2, 1, 4).repeat(2, 1).ravel(), Cut([2, 2], [0], shard=2), CUTS),
    ]:
        wholes, cuts = WHOLES | {"odd": whole}, others | {"odd": cut}
        with pytest.raises(InputError, match="different slices of odd hold the same bytes"):
            merge(deal(wholes, cuts), cuts)
        source = merge(deal(wholes, cuts), strategy_json(cuts, shapes(wholes)))
        assert bits(source.tensors) == bits(wholes)


@pytest.mark.parametrize("name", ["w", "b"])
def test_the_shapes_of_json_must_be_met(merge, ranks, name):
    wrong = shapes(WHOLES) | {name: (6, *WHOLES[name].shape[1:])}
    with pytest.raises(InputError, match=rf"\b{name} .* the strategy gives it .*\[6"):
        merge(ranks, strategy_json(CUTS, wrong))


def test_a_tensor_in_two_stages_must_be_the_same_in_both(merge):
    w = np.arange(8, dtype=np.float32).reshape(2, 4)
    cuts = {"0-w": Cut([2], [0, -1]), "1-w": Cut([2], [-1, 0]), "1-b": Cut([2], [-1])}
    stale, b = np.float32([0]), np.float32([5])
    first = [{"w": part, "b": stale} for part in np.split(w, 2)]
    second = [{"w": part, "b": b} for part in np.split(w, 2, 1)]
    assert bits(merge(first + second, cuts).tensors) == bits({"w": w, "b": b})
    with pytest.raises(InputError, match="copies of w in rank_0 and rank_2 differ"):
        merge(first + second[::-1], cuts)
    with pytest.raises(InputError, match="w is missing from pipeline stage 1: rank_2, rank_3"):
        merge(first, cuts)


def one(cut, **more):
    return strategy_bytes({"w": cut}, **more)


BAD_STRATEGIES = {
    "w cannot be merged: several tensor maps": one(CUTS["w"], more=numbers(2, [1, -1])),
    "b cannot be merged: several tensor maps": strategy_json({"b": Cut([4], [[0]])}, {"b": [4]}),
    "w cannot be merged: it has a field count of 2": one(Cut([4], [0, -1], field=2)),
    "shard of 3 does not divide the 4 ranks": one(Cut([4], [-1, -1], shard=3)),
    "shard of -2 does not divide": one(Cut([4], [-1, -1], shard=-2)),
    "no dimension to cut": one(Cut([4], [], shard=2)),
    r"map \[0, 0\] does not name distinct axes": one(Cut([2, 2], [0, 0])),
    r"map \[2, -1\] does not name distinct axes": one(Cut([2, 2], [2, -1])),
    r"device matrix \[4, 0\]": one(Cut([4, 0], [0, -1])),
    r"device matrix \[1099511627776\]": one(Cut([2**40], [0, -1])),
    "rows of each part": one(Cut([2, 2], [0, -1], rows=(1, 1, 2))),
    "overlap or leave a gap at row 1": one(Cut([2, 2], [0, -1], rows=(2, 2), first_rows=(0, 1))),
    r"\[1, 3\] rows cannot be cut": one(Cut([2, 2], [0, -1], rows=(1, 3), shard=2)),
    "2 for b, 4 for w": strategy_bytes(CUTS | {"b": Cut([2], [-1])}),
    "describes 2 ranks, but .* has rank_3": one(Cut([2], [0, -1])),
    "nothing of pipeline stage 0": strategy_bytes(CUTS, stage=1),
    "lists no tensor": strategy_bytes({}),
    "unknown field 8": one(CUTS["w"], more=number(8, 1)),
    "cut short": strategy_bytes(CUTS)[:-3],
    "does not begin as one": ckpt(WHOLES),
    "Invalid JSON": b"{",
    "w: reversed: Extra": strategy_json(CUTS, shapes(WHOLES)).replace(b"field", b"reversed"),
}


@pytest.mark.parametrize("message", BAD_STRATEGIES)
def test_a_bad_strategy_is_refused(merge, ranks, message):
    with pytest.raises(InputError, match=f"strategy.*: .*{message}"):
        merge(ranks, BAD_STRATEGIES[message])


def test_a_damaged_strategy_gives_no_other_error(tmp_path, ranks):
    job, file, rng = save(tmp_path / "job", ranks), tmp_path / "s.ckpt", random.Random(0)
    refused = 0
    for _ in range(200):
        content = bytearray(strategy_bytes(CUTS))
        content[rng.randrange(len(content))] = rng.choice([0, 1, 2, 8, 10, 18, rng.randrange(256)])
        file.write_bytes(content)
        try:
            dict(read(job, file).tensors)
        except InputError:
            refused += 1
    assert refused > 100


def test_a_folder_of_strategies_must_be_of_one_job(tmp_path, ranks):
    job, folder = save(tmp_path / "job", ranks), tmp_path / "s"
    folder.mkdir()
    with pytest.raises(InputError, match="holds no strategy file"):
        read(job, folder)
    (folder / "a.ckpt").write_bytes(strategy_bytes(CUTS))
    (folder / "b.ckpt").write_bytes(one(Cut([2, 2], [1, -1])))
    with pytest.raises(InputError, match=r"b\.ckpt: It cuts w otherwise than .*a\.ckpt"):
        read(job, folder)


def test_with_no_strategy_every_rank_must_be_there_and_every_tensor_whole(tmp_path, ranks):
    dealt = [{name: WHOLES[name]} for name in WHOLES]
    assert bits(read(save(tmp_path / "thinned", dealt)).tensors) == bits(WHOLES)
    with pytest.raises(InputError, match=r"(?s)copies of w .* give the job's strategy=FILE"):
        read(save(tmp_path / "cut", ranks))
    with pytest.raises(InputError, match=r"strategy: .* no checkpoint of rank_1"):
        read(save(tmp_path / "half", [ranks[0], None, ranks[2]]))


def test_ranks_may_be_encrypted_or_have_a_crc_or_entries_in_runs(merge, ranks, tmp_path):
    def in_runs(tensors):
        rows = b"".join(entry("w", [2, 3], "Float32", row.tobytes()) for row in tensors["w"])
        return with_crc(ckpt({n: each for n, each in tensors.items() if n != "w"}) + rows)

    source = merge(ranks, encode=in_runs)
    assert (bits(source.tensors), source.encrypted) == (bits(WHOLES), False)
    assert source.checked.startswith("the CRC matches")
    with pytest.raises(DamagedSource, match=f"rank_0/{NAME}: .*CRC does not match"):
        merge(ranks, encode=lambda tensors: in_runs(tensors).replace(b"step", b"stop"))
    with pytest.raises(DamagedSource, match="it is empty"):
        merge(ranks, encode=lambda _: b"")

    (key := tmp_path / "key").write_bytes(bytes(range(100, 132)))
    with pytest.raises(InputError, match=r"checkpoint\.key_file: .* is encrypted"):
        merge(ranks, encode=lambda tensors: encrypted(ckpt(tensors), "AES-GCM", key.read_bytes()))
    source = read(tmp_path / "job", tmp_path / "strategy.ckpt", key)
    assert (bits(source.tensors), source.encrypted) == (bits(WHOLES), True)


def test_ranks_may_be_safetensors(merge, ranks):
    def encode(tensors, **metadata):
        crc = zlib.crc32(b"".join(n.encode() + tensors[n].tobytes() for n in sorted(tensors)))
        return safetensors.numpy.save(tensors, {"format": "ms", "crc_num": str(crc)} | metadata)

    name = "net-3_20.safetensors"
    source = merge(ranks, name=name, encode=encode)
    assert (bits(source.tensors), source.metadata) == (bits(WHOLES), {})
    for message, broken in {
        "crc_num does not match": lambda tensors: encode(tensors, crc_num="1"),
        "its header needs": lambda tensors: encode(tensors)[:-1],
        "MindSpore did not write it": lambda tensors: encode(tensors, format="pt"),
    }.items():
        with pytest.raises(InputError, match=message):
            merge(ranks, name=name, encode=broken)


def test_a_file_that_changes_before_it_is_merged_is_refused(merge, ranks, tmp_path):
    source = merge(ranks)
    save(tmp_path / "job", [{"first": WHOLES["b"]} | ranks[0]])
    with pytest.raises(InputError, match=r"rank_0.* changed while it was read"):
        source.tensors["w"]


@pytest.mark.parametrize("suffix", WEIGHT_FORMATS)
def test_an_export_holds_few_tensors_at_a_time(tmp_path, monkeypatch, suffix):
    rng, size = np.random.default_rng(0), 2**17
    wholes = {f"w{index}": rng.random(size // 8) for index in range(32)}
    cuts = dict.fromkeys(wholes, Cut([2], [0]))
    job, output = save(tmp_path / "job", deal(wholes, cuts)), tmp_path / f"whole{suffix}"
    (strategy := tmp_path / "s.ckpt").write_bytes(strategy_bytes(cuts))
    load, storages, alive = Slices.load, [], []

    def watched(slices):  # tracemalloc sees the bytes that are read, but not what torch allocates
        whole = load(slices)
        storages.append(weakref.ref(whole.untyped_storage()))
        alive.append(sum(storage() is not None for storage in storages))
        return whole

    monkeypatch.setattr(Slices, "load", watched)
    tracemalloc.start()
    with output.open("wb") as file:
        WEIGHT_FORMATS[suffix](file, read(job, strategy))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * size
    assert max(alive) <= 2
    assert bits(read(output).tensors) == bits(wholes)


def test_one_ranks_file_is_refused_where_the_other_ranks_show_a_part(tmp_path, ranks):
    for index, (held, message) in enumerate(
        [
            (ranks, "rank_1 has another w"),
            ([WHOLES, WHOLES | {"more": WHOLES["b"]}], "only one of it and rank_1 has more"),
            ([WHOLES, {}], f"rank_1/{NAME} cannot be read"),
        ]
    ):
        file = save(tmp_path / str(index), held) / "rank_0" / NAME
        (link := tmp_path / f"link{index}").symlink_to(file)
        for path in (file, link):
            with pytest.raises(InputError, match=f"(?s){message}.* strategy=FILE"):
                read(path)
        assert bits(read(shutil.copy(file, tmp_path / NAME)).tensors) == bits(held[0])
    save(tmp_path / "0", ranks[:1], "net-4_20.ckpt")
    with pytest.raises(InputError, match="rank_1 has no file of its step"):
        read(tmp_path / "0/rank_0/net-4_20.ckpt")


@pytest.mark.parametrize("place", ["s.ckpt", "rank_0/s.ckpt", "src_strategy/s.ckpt", "s.json"])
def test_one_ranks_file_is_refused_where_a_strategy_shows_a_part(tmp_path, ranks, place):
    file, strategy = save(tmp_path, [ranks[0], None, ranks[2]]) / "rank_0" / NAME, tmp_path / place
    assert bits(read(file).tensors) == bits(ranks[0])
    strategy.parent.mkdir(exist_ok=True)
    is_json = strategy.suffix == ".json"
    strategy.write_bytes(strategy_json(CUTS, shapes(WHOLES)) if is_json else strategy_bytes(CUTS))
    with pytest.raises(InputError, match=f"by {strategy.name}, it lacks some of w"):
        read(file)
    save(tmp_path, [WHOLES] * 4)  # as `integrated_save` does
    assert bits(read(file).tensors) == bits(WHOLES)


def test_a_replica_of_the_whole_model_is_read_with_its_own_statistics(tmp_path):
    replicas = [WHOLES | {"bn.moving_mean": np.float32([rank])} for rank in range(2)]
    (save(tmp_path, replicas) / "rank_2").mkdir()
    assert bits(read(tmp_path / "rank_1" / NAME).tensors) == bits(replicas[1])
