type: fp16
