"""A key that has only an alias of a model."""

from tests.support.gateway import sim_variant


def test_no_error_gives_away_the_models_own_name(serve):
    variants = {"v": sim_variant(sim={"fail_start": "no luck"})}
    keys = [{"key": "guest-secret", "models": "public"}, "owner-secret"]
    models = {"hidden": {"aliases": ["public"], "variants": variants}}
    gateway = serve({"server": {"api_keys": keys}, "models": models}, key="guest-secret")
    replies = [
        gateway.chat(model="public"),
        gateway.chat(model="Public:latest", pin="other", stream=True),
        gateway.chat(model="public", n=2),
        gateway.http.post("/api/generate", json={"model": "public", "prompt": "Hi"}),
    ]
    for reply in replies:
        assert "`public" in reply.text and "hidden" not in reply.text
    assert "has no variant `hidden`" in gateway.chat(model="public", pin="hidden").text
    owners = gateway.chat(model="public", headers={"authorization": "Bearer owner-secret"})
    assert "`hidden/v` failed to start" in owners.text
