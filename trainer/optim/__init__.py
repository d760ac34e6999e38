"""Update rules and learning-rate schedules, as pure functions."""
