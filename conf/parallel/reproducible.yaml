# The same bits on any number of workers. Set micro_batch_size too.
reproducible: true
