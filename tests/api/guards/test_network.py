import pytest

from gateway.api.guards import check_bind
from gateway.config.schema import Server
from gateway.errors import GatewayError


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost", "LocalHost"])
def test_loopback_needs_no_key(host):
    assert check_bind(Server(host=host)) is None


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example.org"])
def test_any_other_address_needs_a_key_or_an_explicit_wish(host):
    with pytest.raises(GatewayError, match=r"server\.api_keys.*server\.allow_unauthenticated"):
        check_bind(Server(host=host))
    check_bind(Server(host=host, api_keys=["secret"]))
    check_bind(Server(host=host, allow_unauthenticated=True))
