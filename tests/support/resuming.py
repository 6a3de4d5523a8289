"""The check that a loader resumes at every step."""

import json

from helpers import record

from webloader import MultiWebLoader, RandomResizedCrop, WebLoader

CROPPED = {"fields": "png cls", "batch_size": 5, "transforms": [RandomResizedCrop(8, flip=0.5), None]}


def through_json(state):
    return json.loads(json.dumps(state))


def check_resume(urls, **options):
    """Save at every step, restore in a loader with another number of processes, and compare the rest."""
    original = MultiWebLoader(urls, processes=2, **options)
    first = through_json(original.state_dict())
    (steps, states), (next_epoch, _) = record(original), record(original)
    assert len(steps) > 2
    for step, state in enumerate([first, *states]):
        resumed = MultiWebLoader(urls, processes=1 if step == len(steps) // 2 else 0, **options)
        resumed.load_state_dict(state)
        rest, later = record(resumed)
        assert rest == (steps[step:] or next_epoch)
        if len(steps[step:]) > 2:  # twice in a row
            again = WebLoader(urls, **options)
            again.load_state_dict(later[1])
            assert record(again)[0] == steps[step + 2 :]
    return steps
