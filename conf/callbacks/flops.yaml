flops: {}
