"""Starting a training run and ending it: its checks, plan, directory and summary."""
