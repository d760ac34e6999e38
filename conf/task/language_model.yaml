type: language_model
