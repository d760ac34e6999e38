from tests.models.text.conftest import no_hub, pretrained

__all__ = ["no_hub", "pretrained"]
