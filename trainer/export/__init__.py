"""Writes weights and graphs for other programs: safetensors, `.ckpt`, ONNX and `torch.export`."""
