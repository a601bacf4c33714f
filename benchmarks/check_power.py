"""Measure how many planted faults the checks of `mlassay add` catch, and how many right answers.

Each seeded model is added as a user would add it, and run on IREE and ONNX Runtime. Faults are
then planted in those right answers. A fault's size is its largest change, over the largest
rounding error that either stack really made on the elements that it changes.

The models are perceptrons, classifiers, detectors, masked logits, outlier channels, attention and
convolutions. A channel, an edge or the small values are zeroed, negated, or scaled by 1% to 100%.

Example:
  python benchmarks/check_power.py --models 200
  python benchmarks/check_power.py --layers benchmarks/seeded_layers
"""

import argparse
import itertools
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import mlassay
from mlassay.cases.case_json import read_case_folder
from mlassay.cases.layers.onnx_form import onnx_model
from mlassay.cases.walk import cases_at
from mlassay.config.configs import load_configs
from mlassay.graphs.onnx_builder import GraphBuilder
from mlassay.numerics.compare import compare
from mlassay.numerics.element_types import type_name
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.records import FailureKind
from mlassay.references.evaluator import NUMPY, TO_F64, Evaluator, widened

CONFIGS = ["iree_cpu_default", "onnxruntime_cpu_default"]
LARGE = 10
"""A fault must be caught if it is over so many times the rounding error."""
MOST_RED = 0.01
FAULTS_OF_A_KIND = 3
TILE = 8


class Network:
    """Writes one seeded model. Every family gives a matrix of rows by channels, or several."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.dtype = np.dtype(self.random.choice(["float32", "float16"]))
        self.build = GraphBuilder(helper.make_graph([], "main", [], []), "v")
        self.biases = []

    def size(self, low, high):
        return int(self.random.integers(low, high + 1))

    def constant(self, values):
        return np.asarray(values, self.dtype)

    def input(self, *shape):
        code = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.build.graph.input.append(helper.make_tensor_value_info("x", code, shape))
        return "x"

    def weights(self, shape, terms):
        return self.constant(self.random.normal(0, terms**-0.5, shape))

    def bias(self, count):
        self.biases.append(self.build.constant(self.constant(self.random.normal(0, 0.3, count))))
        return self.biases[-1]

    def dense(self, x, taken, given):
        product = self.build("MatMul", x, self.weights((taken, given), taken))
        return self.build("Add", product, self.bias(given))

    def activation(self, x):
        return self.build(str(self.random.choice(["Relu", "Tanh", "Sigmoid", "Erf"])), x)

    def trunk(self, rows, channels):
        widths = [self.size(8, 256) for _ in range(self.size(1, 4))]
        x = self.input(rows, widths[0])
        for taken, given in itertools.pairwise(widths):
            x = self.activation(self.dense(x, taken, given))
        return self.dense(x, widths[-1], channels)

    def perceptron(self):
        return self.activation(self.trunk(self.size(2, 24), self.size(9, 64)))

    def classifier(self):
        """Probabilities over many orders of magnitude."""
        logits = self.trunk(self.size(2, 16), self.size(10, 100))
        return self.build("Softmax", self.build("Mul", logits, self.constant(4)), axis=-1)

    def detector(self):
        """Pixel boxes beside class scores."""
        raw = self.trunk(self.size(16, 128), 4 + (classes := self.size(5, 20)))
        boxes, scores = self.build.several("Split", ["b", "s"], raw, np.array([4, classes]), axis=1)
        boxes = self.build("Mul", boxes, self.constant(640))
        scores = self.build("Sigmoid", self.build("Sub", scores, self.constant(3)))
        return self.build("Concat", boxes, scores, axis=1)

    def masked_logits(self):
        side = self.size(9, 40)
        fill = self.random.choice([-1e4, max(-1e9, float(np.finfo(self.dtype).min))])
        kept = np.tril(np.ones((side, side), bool))
        return self.build("Where", kept, self.trunk(side, side), self.constant(fill))

    def outlier_channels(self):
        channels = self.size(16, 64)
        scales = self.constant(10 ** self.random.uniform(-2, 2, channels))
        return self.build("Mul", self.trunk(self.size(2, 32), channels), scales)

    def attention(self):
        width, build = 8 * self.size(2, 8), self.build
        x = self.input(self.size(9, 32), width)
        query, key, value = (self.dense(x, width, width) for _ in range(3))
        scores = build("Softmax", build("MatMul", query, build("Transpose", key)), axis=-1)
        mixed = build("Add", x, self.dense(build("MatMul", scores, value), width, width))
        gain = self.constant(self.random.uniform(0.5, 2, width))
        return build("LayerNormalization", mixed, gain, self.bias(width))

    def convolutions(self):
        widths = [self.size(3, 16) for _ in range(self.size(2, 4))]
        x = self.input(1, widths[0], self.size(9, 20), self.size(9, 20))
        for taken, given in itertools.pairwise(widths):
            kernel = self.weights((given, taken, 3, 3), 9 * taken)
            x = self.activation(self.build("Conv", x, kernel, self.bias(given), pads=[1] * 4))
        return self.build("Transpose", x, perm=[0, 2, 3, 1])

    def model(self, family):
        self.build("Identity", family(self), output="y")
        opsets = [helper.make_opsetid("", 17)]
        model = helper.make_model(self.build.graph, opset_imports=opsets, ir_version=8)
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info
        model.graph.output.extend(info for info in inferred if info.name == "y")
        return model


FAMILIES = [
    *(Network.perceptron, Network.classifier, Network.detector, Network.masked_logits),
    *(Network.outlier_channels, Network.attention, Network.convolutions),
]


def in_f64(model, x, without=None):
    """Evaluate the model, leaving out one bias."""
    wide = widened(model, TO_F64)
    for tensor in wide.graph.initializer:
        if tensor.name == without:
            tensor.CopyFrom(numpy_helper.from_array(np.zeros(tensor.dims), tensor.name))
    return ReferenceEvaluator(wide).run(None, {"x": x.astype(float)})[0]


def planted(right, bias_effects, random):
    """Yield each kind of fault, with the wrong answer as rows by channels."""
    rows, channels = right.shape
    live = right > -1e4

    def scaled(part):
        factor = random.choice([0, -1, 1 + 10 ** random.uniform(-2, 0)])
        return np.where(part & live, right * factor, right)

    row, channel = np.indices(right.shape)
    yield "one channel", scaled(channel == random.integers(channels))
    edge = min(TILE * random.integers(1, channels // TILE + 2), channels) - 1
    tile = random.integers(rows) // TILE
    yield "one tile's edge", scaled((channel == edge) & (row // TILE == tile))
    wrong, one = right.copy(), random.integers(rows)
    pair = random.integers(channels - 1) + np.arange(2)
    wrong[one, pair] = right[one, pair[::-1]]
    yield "a swapped pair", wrong
    wrong = right.copy()
    wrong[one] = np.where(live[one] & live[one - 1], right[one - 1], right[one])
    yield "a stale row", wrong
    if bias_effects:
        yield "a dropped bias", right + bias_effects[random.integers(len(bias_effects))]
    sizes = np.abs(right)
    yield "the small values", scaled(sizes <= np.quantile(sizes[live & (sizes > 0)], 0.1))


def measure(seed, folder, targets, tally):
    network, family = Network(seed), FAMILIES[seed % len(FAMILIES)]
    model, name = network.model(family), f"seed {seed}, {family.__name__} in {network.dtype}"
    onnx.save(model, folder / "model.onnx")
    case_folder = mlassay.add(folder / "model.onnx", to=folder / f"model_{seed}", seed=seed)
    (case,) = read_case_folder(case_folder, mlassay.Suite(folder))
    answers, call = right_answers(case, name, targets, tally)
    if answers:
        x = call.arguments[0].value
        exact = in_f64(model, x)
        effects = [in_f64(model, x, bias) - exact for bias in network.biases]
        plant_faults(name, answers, exact, effects, call.references[0], network.random, tally)


def measure_layer(case, seed, targets, tally):
    """The exact answer is that of the whole layer, and not the case's own, which is repeated."""
    answers, call = right_answers(case, case.variant, targets, tally)
    if not answers:
        return
    model = widened(onnx_model(case.operation), TO_F64)
    if case.operation.is_quantized:  # DequantizeLinear has no f64.
        model = onnx_model(case.operation)

    def evaluated(without=None):
        inputs = [np.zeros_like(x.value) if x.name == without else x.value for x in call.arguments]
        (outputs,) = Evaluator(case.file, model, inputs).run(engine=NUMPY)
        return outputs["y"].astype(float)

    exact, random = evaluated(), np.random.default_rng(seed)
    effects = [evaluated("bias") - exact] if case.operation.bias else []
    if exact.shape[-1] > 1:  # Some of the faults need a pair.
        plant_faults(case.variant, answers, exact, effects, call.references[0], random, tally)


def right_answers(case, name, targets, tally):
    answers, call = [], None
    for target in targets:
        record, attempt = target.test_with_attempt(case)
        if record.failure is None or record.failure.kind is FailureKind.WRONG_OUTPUT:
            tally[target.config.name].update(all=1, red=not record.outcome.green)
        if record.outcome.green:
            call = attempt.invocation
            answers += target.backend.run(attempt.job, attempt.program, call)
        else:
            failure = record.failure
            print(f"{name}, {record.config}: {failure.cause}\n{failure.details}", file=sys.stderr)
    return answers, call


def plant_faults(name, answers, exact, bias_effects, check, random, tally):
    shape = (-1, exact.shape[-1])
    rounding = np.max([np.abs(x.astype(float) - exact) for x in answers], axis=0).reshape(shape)
    effects = [effect.reshape(shape) for effect in bias_effects]
    for number in range(FAULTS_OF_A_KIND):
        right = answers[number % len(answers)].astype(float).reshape(shape)
        for kind, wrong in planted(right, effects, random):
            wrong = wrong.astype(check.dtype)
            change = np.abs(wrong.astype(float) - right)
            error = rounding[change > 0].max(initial=0)
            if change.max() <= LARGE * error:
                continue
            wrong = wrong.reshape(exact.shape)
            caught = not compare(wrong, check).matches
            untightened = not compare(wrong, replace(check, tightening=None)).matches
            for row in (kind, f"all in {type_name(check.dtype)}", "all"):
                tally[row].update(all=1, caught=caught, untightened=untightened)
            if not caught:
                sizes = f"a change of {change.max():.2g}, where rounding made {error:.2g}"
                print(f"{name}: missed {kind}: {sizes}", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", type=int, default=200, help="how many (default: 200)")
    parser.add_argument("--layers", type=Path, metavar="DIR", help="a layer list, for the models")
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--least-caught", type=float, default=0.99, metavar="SHARE")
    parser.add_argument("--config-files", nargs="+", default=CONFIGS, metavar="CONFIG")
    args = parser.parse_args()
    workspace, tally = Workspace(RunOptions()), defaultdict(Counter)
    targets = [Target(config, workspace) for config in load_configs(args.config_files)]
    try:
        for target in targets:
            target.probe()
        if args.layers:
            for seed, case in enumerate(cases_at(args.layers.absolute()), args.first_seed):
                measure_layer(case, seed, targets, tally)
        else:
            with tempfile.TemporaryDirectory() as folder:
                for seed in range(args.first_seed, args.first_seed + args.models):
                    measure(seed, Path(folder), targets, tally)
    finally:
        workspace.close(keep=False)

    right = {target.config.name: tally.pop(target.config.name) for target in targets}
    faults = tally["all"]
    print(f"| Fault over {LARGE} times the rounding error | Planted | Caught | With one bound |")
    print("|---|--:|--:|--:|")
    for kind in sorted(tally, key=lambda kind: (kind == "all", kind.startswith("all"))):
        count = tally[kind]
        shares = (f"{count[key] / count['all']:.1%}" for key in ("caught", "untightened"))
        print(f"| {kind} | {count['all']:,} | {' | '.join(shares)} |")
    for name, count in right.items():
        print(f"{name}: {count['red']} of {count['all']} right answers are red")
    answers = sum(right.values(), Counter())
    too_few = faults["caught"] < args.least_caught * faults["all"]
    return int(too_few or answers["red"] > MOST_RED * answers["all"])


if __name__ == "__main__":
    sys.exit(main())
