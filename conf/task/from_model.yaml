type: from_model
