"""`checkpoint.key_file`."""

import hashlib
import io
import random

import pytest

from tests.checkpoint.stores import Bench, raw, same, state, tree, write_key
from trainer.checkpoint.format import encryption
from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.encryption import Key, decrypt, encrypt, load_key
from trainer.checkpoint.result import write_result
from trainer.errors import InputError

KEY = Key(bytes(range(32)))
HEADER, TAG, CHUNK = 64, 16, 32


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(encryption, "CHUNK", CHUNK)


def opened(ciphertext):
    return b"".join(decrypt(io.BytesIO(ciphertext), KEY, "file"))


def test_any_length_in_any_parts_comes_back(small_chunks):
    chance = random.Random(0)
    for length in range(3 * CHUNK + 2):
        plain, cut = chance.randbytes(length), chance.randint(0, length)
        assert opened(b"".join(encrypt([plain[:cut], b"", plain[cut:]], KEY))) == plain


def test_any_change_is_damage_and_never_a_wrong_key(small_chunks):
    ciphertext = b"".join(encrypt([bytes(range(2 * CHUNK))], KEY))
    header, one, two, end = encrypt([bytes(range(2 * CHUNK))], KEY)
    assert (len(header), len(one), len(end)) == (HEADER, CHUNK + TAG, TAG)
    changes = [
        *(ciphertext[:length] for length in range(len(ciphertext))),
        *(
            ciphertext[:i] + bytes([ciphertext[i] ^ 2]) + ciphertext[i + 1 :]
            for i in range(len(ciphertext))
        ),
        ciphertext + b"\0",
        header + two + one + end,
        header + one + end,
        header + ciphertext[HEADER:],
    ]
    for changed in changes:
        with pytest.raises(Damaged):
            opened(changed)


@pytest.mark.parametrize(
    "content", [KEY.secret, KEY.secret.hex().encode(), KEY.secret.hex().upper().encode() + b"\r\n"]
)
def test_a_key_is_raw_or_hex(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    assert load_key(tmp_path / "key") == KEY


@pytest.mark.parametrize("content", [b"", b"hunter2", b"ab" * 16, b"ab" * 33, bytes(33)])
def test_anything_else_is_refused_without_being_shown(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(InputError, match=r"checkpoint\.key_file: .* 32 raw bytes") as caught:
        load_key(tmp_path / "key")
    assert not content or content.decode() not in str(caught.value)


@pytest.mark.parametrize(("digit", "reason"), [("b", "wrong key"), (None, "is encrypted")])
def test_a_wrong_or_missing_key_sets_nothing_aside(tmp_path, digit, reason):
    right = Bench(tmp_path / "run", key_file=write_key(tmp_path / "right")).save(1, 2, 3)
    right.file(3, "manifest").unlink()
    before = tree(right.run.path)
    with pytest.raises(InputError, match=f"checkpoint.key_file: .*{reason}"):
        Bench(right.run.path, key_file=digit and write_key(tmp_path / "wrong", digit)).restore()
    assert tree(right.run.path) == before
    assert same(right.restore(), state(2))


@pytest.mark.parametrize("deduplicate", [False, True])
def test_nothing_stored_gives_away_a_tensor_its_hash_or_the_key(tmp_path, deduplicate):
    plain = Bench(tmp_path / "plain", deduplicate=deduplicate).save(1)
    key_file = write_key(tmp_path / "key", "7")
    bench = Bench(tmp_path / "run", key_file=key_file, deduplicate=deduplicate).save(1)
    write_result(bench.run, bench.spec, state(1).under("model/"), 1)
    stored = b"".join(tree(bench.run.path).values())
    secrets = [
        *(raw(tensor)[2] for name, tensor in state(1).tensors.items() if name != "cursor"),
        *(hashlib.sha256(file).hexdigest().encode() for file in tree(plain.run.path).values()),
        b"7" * 64,
        b"\x77" * 32,
    ]
    assert [secret for secret in secrets if secret in stored] == []
    assert not list(bench.run.path.rglob("*.safetensors"))


def test_equal_states_look_unrelated(tmp_path):
    bench = Bench(tmp_path / "run", key_file=write_key(tmp_path / "key"))
    bench.save(state(1, seed=0), state(2, seed=0))
    assert bench.file(1).read_bytes()[HEADER:] != bench.file(2).read_bytes()[HEADER:]
    assert {file["fingerprint"] for file in bench.manifest(1)["files"].values()} == {None}


def test_a_key_can_be_added_to_a_run(tmp_path):
    Bench(tmp_path / "run").save(1)
    bench = Bench(tmp_path / "run", key_file=write_key(tmp_path / "key"))
    assert same(bench.restore(), state(1))
    assert bench.save(2).file(2).suffix == ".enc"
