"""Writes models as safetensors, `.ckpt`, ONNX, `torch.export` and Hugging Face folders."""
