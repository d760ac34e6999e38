type: tabular
