import json


def interrupting_after(trials):
    """A `progress` function that presses Ctrl-C."""

    def progress(report):
        if report.trials >= trials:
            raise KeyboardInterrupt

    return progress


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
