type: adamw
