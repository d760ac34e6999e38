"""A model divided over a mesh, on FSDP2, DTensor and torch's pipelining."""
