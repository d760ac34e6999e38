"""The process that does not train: it starts workers, judges faults and writes the logs.

It has one thread and never touches a device, so it can fork a worker at any time.
"""
