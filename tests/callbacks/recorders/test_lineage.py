from types import SimpleNamespace

from trainer.callbacks.lineage import Lineage
from trainer.rundir.paths import RunDir


def test_a_signed_url_is_shared_without_its_user_and_query(tmp_path):
    run = RunDir(tmp_path)
    run.config.write_text("mirror: https://me:swordfish@store.invalid/runs?sig=marlin\nseed: 1\n")
    fitted = SimpleNamespace(digests={})
    dataset = SimpleNamespace(train=[0], valid=None, test=None, preprocessing=fitted)
    shared = Lineage.of(run, dataset, parameters=1).keys()
    assert shared == {"mirror": "https://store.invalid/runs?(hidden)", "seed": "1"}
