"""Run by MindSpore's own Python: prints its metrics of each class of each pair of masks."""

import json
import sys

import numpy as np
from mindspore import train


def measured(metric, *inputs):
    metric.update(*inputs)
    return float(metric.eval())


def of_class(predicted, true, at):
    regions = ((mask == at)[None].astype(float) for mask in (predicted, true))
    distances = {
        "hausdorff": train.HausdorffDistance(),
        "hausdorff_95": train.HausdorffDistance(percentile=95.0),
        "surface_distance": train.MeanSurfaceDistance(symmetric=True),
        "rms_surface_distance": train.RootMeanSquareDistance(symmetric=True),
    }
    found = {name: measured(metric, predicted, true, at) for name, metric in distances.items()}
    return found | {"dice": measured(train.Dice(), *regions)}


pairs = [np.array(pair) for pair in json.load(sys.stdin)]
print(json.dumps([[of_class(*pair, at) for at in range(3)] for pair in pairs]))
