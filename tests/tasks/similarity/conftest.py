from tests.models.text.conftest import graphs, no_hub, pretrained

__all__ = ["graphs", "no_hub", "pretrained"]
