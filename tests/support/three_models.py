"""Three simulated models, of which the two largest cannot share their 24 GiB card."""

from tests.support.gateway import sim_events, sim_variant

SIZES_GIB = {"14": 14, "13": 13, "9": 9}


def three_models(events, start_seconds=0):
    sim = {"speed": {1: 200, 4: 600}, "start_seconds": start_seconds, "events": events}
    models = {
        name: {"variants": {"v": sim_variant(name, sim, device="gpu0", memory=f"{gib}GiB")}}
        for name, gib in SIZES_GIB.items()
    }
    return {"devices": {"gpu0": {"memory": "24GiB"}}, "models": models}


def most_gib_at_once(events):
    """By the engines' own account of when they started and stopped."""
    changes = sorted(
        (event["time"], sign * SIZES_GIB[event["name"]])
        for what, sign in (("start", 1), ("stop", -1))
        for event in sim_events(events, what)
    )
    held = most = 0
    for _, change in changes:
        held += change
        most = max(most, held)
    return most
