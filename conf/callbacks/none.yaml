# @package _global_
# No callback at all, not even the progress display.
callbacks: null
