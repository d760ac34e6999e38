# Save only when the run stops or finishes.
every: null
