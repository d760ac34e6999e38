"""The process that starts workers, handles their faults and writes the logs. It does not train.

It has one thread and never touches a device, so it can fork a worker at any time. Start reading at
`Supervisor.turn`.
"""
