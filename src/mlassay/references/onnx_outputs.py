"""From an ONNX model's results to the references and checks that its case stores."""

from collections.abc import Sequence
from dataclasses import replace

from mlassay.errors import UnfitError
from mlassay.numerics.element_types import Tensor
from mlassay.references.bounds import UnstableError
from mlassay.references.evaluator import Evaluator
from mlassay.references.outputs import (
    Checks,
    Witness,
    refuse_useless_checks,
    refuse_useless_outputs,
)
from mlassay.references.tolerances import Simulator
from mlassay.references.witnesses import Witnesses
from mlassay.storage.download import Report


def derive_checks(
    evaluator: Evaluator,
    precision: str,
    report: Report,
    *,
    lowerable: bool,
    given: Sequence[Witness] = (),
    trusted: str | None = None,
    samples: Sequence[Sequence[Tensor]] = (),
) -> dict[str, Checks]:
    """Return the checks of all outputs by precision, the model's own first.

    `given` are results from elsewhere than the ONNX engines. `samples` are the inputs on which a
    config that quantizes will calibrate.
    """
    simulator, origin = Simulator(evaluator, precision), evaluator.origin
    refuse_useless_outputs({name: simulator.exact[name] for name in evaluator.output_types}, origin)
    try:
        own = simulator.own_checks()
    except UnstableError as error:
        raise UnfitError(f"{origin} cannot be checked with these inputs: {error}") from error
    refuse_useless_checks(own, precision, origin)
    witnesses = Witnesses(simulator, list(given), trusted)
    own = {name: witnesses.settle(check) for name, check in own.items()}
    found = {precision: own}
    if lowerable:
        for lower, checks in simulator.lower_checks(samples, report).items():
            found[lower] = {name: replace(checks[name], values=own[name].values) for name in own}
    return found
