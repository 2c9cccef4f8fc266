import pytest

from engines.fit import Budget, Device, DeviceKind, Room
from engines.headers import read_model_info
from engines.sizing import GIB
from engines.spec import Spec
from engines.weights import locate
from tests.support import made_up


@pytest.fixture(scope="session")
def info_of(tmp_path_factory):
    """A made-up model's shape: a GGUF quantisation is in capitals, a folder's form is not."""
    known = {}

    def info_of(model, form="Q4_K_M", **options):
        if (key := repr((model, form, options))) not in known:
            place = tmp_path_factory.mktemp("weights")
            if form.isupper():
                path = made_up.gguf(place / "m.gguf", model, form)
            else:
                path = made_up.folder(place, model, form, **options)
            known[key] = read_model_info(locate(str(path)))
        return known[key]

    return info_of


@pytest.fixture(scope="session")
def fit_on():
    """Size a shape for an engine on cards with so many GiB free; with none, on the CPU."""

    def fit_on(engine, info, *cards, ram=64, card_total=None, nodes=None, **settings):
        host = Room(Device("host", DeviceKind.CPU, 64 * GIB), int(ram * GIB))
        names = [f"{node}/gpu{i}".lstrip("/") for i, node in enumerate(nodes or [""] * len(cards))]
        rooms = tuple(
            Room(Device(name, DeviceKind.CUDA, int((card_total or free) * GIB)), int(free * GIB))
            for name, free in zip(names, cards, strict=True)
        )
        spec = Spec(model="m", variant="v", engine="any", **settings)
        return engine.fit(spec, info, Budget(rooms or (host,), host))

    return fit_on
