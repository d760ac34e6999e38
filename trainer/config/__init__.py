"""From the command line and YAML files to a validated spec. `compose.py` tells the whole story.

Scalars stay as they were spelled until the schema says what kind of value their key takes.
"""
