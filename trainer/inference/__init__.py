"""Using a trained model: from records to answers and generated text."""
