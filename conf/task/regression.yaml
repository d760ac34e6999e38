type: regression
