"""Trains and evaluates a model. It knows no callback, task, strategy or format by name.

From the top: `loop` runs sinks, and evaluates and logs between them. A `sink` is a run of steps
with one round trip to the host. A `step` takes a `batch` from the `feed`, in the `order` that the
seed gives, computes its gradient, and hands that to the `update`.
"""
