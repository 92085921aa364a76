"""Watching what is gathered."""

import contextlib

from benchmarks.traffic import Traffic

NO_REUSE = {"stage3_max_reuse_distance": 0}


def is_whole(param):
    """Gathered, or being gathered."""
    return param.ds_status.name != "NOT_AVAILABLE"


def whole_elements(model):
    return sum(param.ds_numel for param in model.parameters() if is_whole(param))


@contextlib.contextmanager
def gathers(model):
    """Yields a list that gets the names in each all-gather, and the elements that are whole once it begins."""
    found, names = [], {param: name for name, param in model.named_parameters()}
    originals = {param: param.all_gather_coalesced for param in names}

    def gather(params, **options):
        handle = originals[params[0]](params, **options)
        found.append(({names[param] for param in params}, whole_elements(model)))
        return handle

    for param in names:
        param.all_gather_coalesced = gather
    try:
        yield found
    finally:
        for param, original in originals.items():
            param.all_gather_coalesced = original


def traffic_of(action, *arguments):
    with Traffic() as traffic:
        action(*arguments)
    return traffic
