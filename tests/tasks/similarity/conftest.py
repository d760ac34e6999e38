from tests.models.text.conftest import graphs, pretrained

__all__ = ["graphs", "pretrained"]
