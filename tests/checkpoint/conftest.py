import os
import uuid

import pytest

from tests.tiers import leave_unit_tier


@pytest.fixture(scope="session")
def s3_server():
    """An S3-compatible server on loopback."""
    leave_unit_tier("starts a server")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    """A new bucket, with an environment that leads to it and to nothing else."""
    s3fs = pytest.importorskip("s3fs")
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": s3_server,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    bucket = uuid.uuid4().hex
    s3fs.S3FileSystem(skip_instance_cache=True).call_s3("create_bucket", Bucket=bucket)
    return f"s3://{bucket}/runs/a"


@pytest.fixture
def sftp_url(tmp_path, monkeypatch):
    """That of the folder `served`, with a password. The client finds no keys and no agent."""
    pytest.importorskip("paramiko")
    from tests.checkpoint.sftp_server import serving

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (root := tmp_path / "served").mkdir()
    with serving(root, tmp_path / ".ssh" / "known_hosts") as url:
        yield url
