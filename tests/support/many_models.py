"""A team's gateway: thirty simulated models on two cards, some of which cannot run."""

from tests.support.gateway import sim_variant
from tests.support.two_gears import two_gears

ADMIN_KEY = "admin-key-0123456789"
KEYS = {name: f"{name}-key-0123456789" for name in ("open-webui", "agents", "nightly-evals")}

_SIZES_GIB = {"1b": 1.2, "4b": 3.1, "8b": 5.6, "14b": 9.4, "32b": 19.5}
_FAMILIES = ("chat", "coder", "maths", "reader", "writer")


def many_models(folder):
    def model(gib, sim=None, task=None, **settings):
        speed = {1: round(600 / (gib + 2)), 8: round(2400 / (gib + 2))}
        settings = {"device": "gpu1", "memory": f"{gib}GiB", "slots": 8, "context": 8192} | settings
        variant = sim_variant("main", {"speed": speed} | (sim or {}), **settings)
        return {"task": task, "variants": {"main": variant}}

    config = two_gears(folder, "simulated-8b")
    config["devices"]["gpu1"] = {"memory": "24GiB"}
    config["models"] |= {
        f"{family}-{size}": model(gib) for family in _FAMILIES for size, gib in _SIZES_GIB.items()
    }
    config["models"] |= {
        "chat-70b": model(41),
        "embedder": model(0.6, task="embedding"),
        "seer-8b": model(6.8),
        "tuned-8b": model(5.6, {"fail_start": "error: tensor 'blk.7.attn_q.weight' is missing"}),
    }
    budgets = {"agents": "2M/day", "nightly-evals": "500/day"}
    keys = [{"key": key, "name": name, "tokens": budgets.get(name)} for name, key in KEYS.items()]
    config["server"] = {"api_keys": [{"key": ADMIN_KEY, "name": "admin", "admin": True}, *keys]}
    return config
