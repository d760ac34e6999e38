"""The command line, its modes and the supervisor. The only package that knows Hydra."""
