type: fp32
