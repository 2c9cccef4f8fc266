import pytest

from gateway.scheduling.types import Priority

ASKS_HIGH, ASKS_LOW = {"x-gearshift-priority": "high"}, {"x-gearshift-priority": "low"}


@pytest.mark.parametrize(
    ("of_key", "headers", "priority"),
    [
        (None, {}, Priority.NORMAL),
        (None, ASKS_HIGH, Priority.HIGH),
        ("High", {}, Priority.HIGH),
        ("high", ASKS_LOW, Priority.LOW),
        ("high", {"x-gearshift-task": "title"}, Priority.LOW),
        ("normal", ASKS_HIGH, Priority.NORMAL),
        ("low", {}, Priority.LOW),
        ("low", ASKS_HIGH, Priority.LOW),
    ],
)
async def test_a_keys_priority_is_its_default_and_its_ceiling(api, of_key, headers, priority):
    api.runtime.configure(api_keys=[{"key": "secret", "priority": of_key}])
    await api.chat(headers=headers | {"x-api-key": "secret"})
    assert api.runtime.job.priority is priority
