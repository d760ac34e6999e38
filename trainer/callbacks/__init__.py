"""What `callbacks.NAME` turns on.

Those that decide are `engine.callback.Callback`s and run in every worker. Those that only watch
are `observer.Observer`s and run in the supervisor, where they cannot touch the weights.
"""
