"""`mode=serve`: a run's answers over HTTP.

`server` listens, and `app` has the routes and limits. `rows` answers `/predict`, and `openai` a
language model's routes. Both hand their work to the one thread of `batching`.
"""
