"""A user's functions, which the runs in these tests name."""


def note(moment):
    with (moment.run_dir / "heard.txt").open("a") as file:
        print(moment.event, moment.step, moment.epoch, moment.rank, *moment.metrics, file=file)


def stop_from_rank_one(moment):
    if moment.rank == 1 and moment.step == 12:
        moment.request_stop()


def halve_late(lr, step):
    return lr / 2 if step > 3 else lr


def no_number(lr, step):
    return "fast"


def too_short_a_table(lr, step):
    return ([lr] * 6)[step - 1]
