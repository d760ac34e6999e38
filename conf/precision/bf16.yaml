type: bf16
