"""`callbacks.prometheus`: the run's progress in Prometheus's text format."""
