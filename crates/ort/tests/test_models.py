"""Published models that tract cannot load, against the stock runtime."""

import pytest
from beside_ort import difference
from models import CASES
from provider import outputs
from sessions import claimed, session


@pytest.mark.parametrize("name", ["piper", "kokoro"])
def test_a_whole_voice_agrees(library, name):
    model, inputs = CASES[name].model(), CASES[name].inputs()
    ours = session(model, library)
    assert sum(island.count("Conv") for island in claimed(ours)) > 80
    assert difference(outputs(ours, inputs), outputs(session(model, None), inputs)) < 1e-4
