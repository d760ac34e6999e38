"""From the command line and YAML files to a validated spec. Begin with `compose.compose`.

Scalars stay as they were spelled until the schema says what kind of value their key takes.
"""
