"""MindSpore's `.ckpt` files, read and written without MindSpore.

`format` has the constants, `wire` the Protocol Buffers subset, `entries` the messages and `cipher`
the encrypted blocks; `reader` and `writer` put them together. `ranks` merges the files of a
parallel job.
"""
