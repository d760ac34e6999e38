"""A declarative trainer on PyTorch. `docs/architecture.md` is the map."""
