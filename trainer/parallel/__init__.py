"""Trains a model that is sharded over a mesh, on FSDP2, DTensor and torch's pipelining.

Before any worker starts, `choice` makes a `partition` from a `trace` of the `meta_model`. In a
worker, the `sink` runs a `step` of several `passes` through this rank's `network`.
"""
