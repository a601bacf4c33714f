"""Reference outputs, their tolerances, and the proof that a check can fail.

It knows nothing of cases or back ends, and needs no torch. Start at `onnx_checks.derive_checks`,
which takes an ONNX model with its inputs and returns a proven check for each output:

    checks = derive_checks(Evaluator(path, model, arrays), "f32")["f32"]

`simulation` rewrites the graph to make the errors of a right compiler, `evaluator` runs it,
`tolerances` turns the errors into bounds, `proof` plants faults that those must catch, and
`witnesses` chooses the reference values.
"""
