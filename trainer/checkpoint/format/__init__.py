"""The stored bytes: manifests, safetensors files and their encryption. It knows no run."""
