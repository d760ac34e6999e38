"""A parallel MindSpore job's folder of `rank_N/`, read as whole tensors.

`folder` chooses a file for each rank, and `rank_file` opens one. `strategy` reads the files that
give each tensor a `layout`. `slices` checks and joins one tensor, and `job` all of them.
`one_rank` refuses a single file that is only a part.
"""
