"""Every bundled check is held to faults in one row, one channel, or the small values."""

import numpy as np
import pytest

from mlassay.cases.case import FileFinder
from mlassay.cases.case_json import JsonCase
from mlassay.cases.suite import SuiteFinder
from mlassay.cases.values import load_reference
from mlassay.cases.walk import walk_folders
from mlassay.numerics.compare import compare
from mlassay.numerics.element_types import DTYPES, is_integer
from mlassay.references.proof import accepted_faults, proven
from mlassay.storage.cache import Cache
from support import CHECKOUT, right_answer

SUITES = CHECKOUT / "suites"
CHECKS = {
    f"{case.name}-{case.variant}-{output.name}-{precision}": (case, output, precision)
    for _, _, cases in walk_folders(SUITES, SuiteFinder([SUITES], SUITES), unrequested=True)
    for case in cases
    if isinstance(case, JsonCase)
    for output in case._own_values.outputs
    for precision in output.tolerances
    if not is_integer(DTYPES[output.dtype])
}

# In these, int8's noise is as large as some of the values.
TOO_NOISY = {
    "models/bert_base/int8--last_hidden_state-quantized",
    "models/distilgpt2/int8--centered_logits-quantized",
    "models/resnet50/f32-batch_1-logits-int8",
    "models/resnet50/f32-batch_4-logits-int8",
}


@pytest.mark.parametrize("key", CHECKS)
def test_a_check_sees_each_part_or_says_that_it_does_not(key, tmp_path):
    case, output, precision = CHECKS[key]
    check = load_reference(output, precision, FileFinder(case, Cache(tmp_path)))
    stated = check.tolerance.unchecked
    assert bool(check.unchecked) == (key in TOO_NOISY)
    if key not in TOO_NOISY and case.name != "models/resnet50/int8":
        assert not accepted_faults(check, "f32")  # So a 5% scale is caught in int8 too.
    assert set(proven(check, precision).tolerance.unchecked) <= set(stated)

    # The proof reckons with the bounds. These faults go through the comparison itself.
    right = right_answer(check)
    first = np.unravel_index(np.flatnonzero(check.values)[0] * check.sample_step, check.shape)
    for axis, index in enumerate(first):
        thick = check.values.size >= 16 * check.shape[axis]
        if thick and not any(f"along axis {axis} " in note for note in stated):
            wrong = right.copy()
            np.moveaxis(wrong, axis, 0)[index] = 0
            assert not compare(wrong, check).matches, f"slice {index} along axis {axis}"
    if not any("smallest 10%" in note for note in stated):
        sizes = np.abs(check.values)
        small = np.abs(right) <= np.quantile(sizes[sizes > 0], 0.1).astype(right.dtype)
        assert not compare(np.where(small, 0, right), check).matches
