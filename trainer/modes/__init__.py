"""What each `mode` of the command does, a module each. `dispatch` chooses among them."""
