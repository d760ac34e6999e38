type: mlp
