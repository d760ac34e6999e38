"""`callbacks.profiler`: workers trace some steps, and the supervisor stores the traces."""
