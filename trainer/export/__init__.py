"""Weights and graphs for other programs: safetensors, MindSpore `.ckpt`, ONNX, `torch.export`."""
