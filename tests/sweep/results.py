"""Reading what a sweep leaves behind."""

import csv

from tests.support import events


def results(directory):
    with (directory / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(directory, name):
    return [row[name] for row in results(directory)]


def launches(directory):
    """How many workers each point has had."""
    points = (config.parent for config in directory.glob("*/config.yaml"))
    return {point.name: len(events(point, "worker_started")) for point in points}
