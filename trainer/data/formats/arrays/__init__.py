"""Finds the inputs and labels in npy, npz and safetensors files."""
