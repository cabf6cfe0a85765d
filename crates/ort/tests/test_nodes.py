"""ONNX's own cases for each operator. Those that the stock runtime passes must pass with the provider."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from sessions import claimed, session


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        all_cases = collect_testcases(None)

    def has_only_tensors(case):
        return all(isinstance(own, np.ndarray | np.generic) for side in case.data_sets[0] for own in side)

    return list(filter(has_only_tensors, all_cases))


def run(case, library, has_constants):
    """Raises unless the outputs are right. With constants, all inputs but the first are initializers."""
    model, (inputs, expected) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    feeds = {info.name: np.asarray(value) for info, value in zip(model.graph.input, inputs, strict=True)}
    if has_constants:
        model.graph.initializer.extend(numpy_helper.from_array(feeds.pop(name), name) for name in list(feeds)[1:])
        del model.graph.input[1:]
    own = session(model.SerializeToString(), library, 1, **({"claim_all": "1"} if library else {}))
    for got, want in zip(own.run(None, feeds), expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol)
        else:
            np.testing.assert_array_equal(got, want)
    return own


@pytest.mark.parametrize("has_constants", [False, True])
def test_what_stock_passes(cases, library, has_constants):
    passed, taken, faults = 0, 0, []
    for case in cases:
        try:
            run(case, None, has_constants)
        except Exception:
            continue
        passed += 1
        try:
            taken += bool(claimed(run(case, library, has_constants)))
        except Exception as error:
            faults.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    print(f"NOTE: the provider ran part or all of {taken} of the {passed} node cases that stock passes")
    assert not faults, "\n".join(faults)
    assert taken > 600
