type: text_classifier
