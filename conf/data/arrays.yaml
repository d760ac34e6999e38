type: arrays
