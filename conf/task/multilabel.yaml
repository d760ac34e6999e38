type: multilabel
