"""Ray is an extra, which one machine never pays for."""

import re
import sys

import pytest

from engines.progress import Progress
from gateway.cluster import backend_for
from gateway.config.errors import ConfigError
from gateway.config.load import parse_config
from tests.support.gateway import one_model, sim_variant


def clustered(address):
    return parse_config(one_model(sim=sim_variant()) | {"cluster": {"ray_address": address}})


def test_one_machine_imports_neither_ray_nor_the_cluster(serve):
    gateway = serve(one_model(sim=sim_variant()), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert gateway.chat().is_success
    imported = re.findall(r"^import time:.*\| +(\S+)$", gateway.log(), re.MULTILINE)
    assert "gateway.runtime.backend" in imported
    assert not [name for name in imported if re.match(r"ray\b|gateway\.cluster\.", name)]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[ray\]'"):
        backend_for(clustered("auto"), Progress())


@pytest.mark.parametrize("address", ["local", "ray://head:10001", "head", ":6379", "head:99999"])
def test_an_address_that_is_not_a_heads_is_refused(address):
    with pytest.raises(ConfigError, match="address of Ray's head"):
        clustered(address)
