"""Weights from outside the run: other runs, safetensors files and MindSpore's `.ckpt`.

`sources` opens any of them, and `warm_start` copies them into a new model (`model.init_from`).
"""
