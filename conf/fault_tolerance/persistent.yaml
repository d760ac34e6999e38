# Finish if at all possible, even where that changes bits.
skip_bad_batches: true
shrink: true
