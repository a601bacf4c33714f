"""The search algorithms, on made-up answers."""

import math
import random
from functools import cache

from hypothesis import given, settings
from hypothesis import strategies as st

from mlassay.graphs.network import Network, Node
from mlassay.numerics.tensor_type import TensorType
from mlassay.records import OutputError
from mlassay.triage.layers.wrong_numbers import WrongNumberSearch
from mlassay.triage.reduction import minimize
from mlassay.triage.releases import find_boundary


@given(st.integers(1, 200), st.data())
def test_exactly_the_items_that_fail_together_are_kept(count, data):
    culprits = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=4))
    asked = []
    kept = minimize(range(count), lambda items: asked.append(items) or culprits <= set(items))
    assert kept == tuple(sorted(culprits))
    assert len(asked) == len(set(asked))
    assert len(culprits) > 1 or len(asked) <= 2 * math.ceil(math.log2(count))


@given(st.lists(st.sets(st.integers(0, 9), min_size=1), min_size=1, max_size=3))
def test_of_several_causes_a_whole_one_is_kept(causes):
    def fails(items):
        return any(cause <= set(items) for cause in causes)

    kept = minimize(range(10), fails)
    assert fails(kept)
    assert not any(fails(set(kept) - {item}) for item in kept)


@given(st.integers(2, 60), st.data())
def test_the_boundary_is_found_and_no_skipped_release_is_blamed(count, data):
    change = data.draw(st.integers(1, count))
    skipped = data.draw(st.sets(st.integers(1, count - 1)))
    asked = []

    def differs(index):
        asked.append(index)
        return None if index in skipped else index >= change

    usable = set(range(count)) - skipped
    assert find_boundary(0, count, differs) == (
        max(index for index in usable if index < change),
        min((index for index in usable if index >= change), default=None),
    )
    assert len(set(asked) - skipped) <= 1 + math.ceil(math.log2(count))


def residual_network(count, seed, elements=1):
    """A chain in which some layers also read an earlier value. Layer n makes the value "n"."""
    generator = random.Random(seed)
    names = ["x", *map(str, range(count))]
    nodes = []
    for index in range(count):
        skip = names[max(index - generator.choice([0, 0, 0, 3, 12, 200]), 0)]
        nodes.append(Node("op", "", (names[index], skip), (str(index),)))
    return Network(nodes, ["x"], names[-1:], dict.fromkeys(names, TensorType((elements,), "f32")))


def search_with(network, errors_made):
    """`errors_made(cut)` gives the error that each faulty layer adds. Also return the cuts."""
    tried = []

    @cache
    def measure(cut):
        tried.append(cut)
        errors, made = {}, errors_made(cut)
        for layer in cut.layers:
            inherited = max(errors.get(name, 0) for name in network.needs[layer])
            errors[str(layer)] = inherited + made.get(layer, 0)
        return [
            OutputError(name=name, matches=errors[name] < 0.002, relative_l2=errors[name])
            for name in cut.outputs
        ]

    return WrongNumberSearch(network, measure, 0.5).smallest_wrong_piece(), tried


@settings(max_examples=25)
@given(st.integers(1, 2500), st.integers(0, 99), st.data())
def test_one_wrong_layer_is_found_in_few_pieces_of_which_none_is_late(count, seed, data):
    fault = data.draw(st.integers(0, count - 1))
    found, tried = search_with(residual_network(count, seed), lambda cut: {fault: 0.5})
    assert found.layers == (fault,)
    assert len(tried) <= 6
    assert max(cut.layers[-1] for cut in tried) < fault + 1300


@settings(max_examples=25)
@given(st.integers(2, 700), st.integers(0, 99), st.data())
def test_layers_that_are_wrong_only_when_fused_are_found_together(count, seed, data):
    first = data.draw(st.integers(0, count - 2))
    network = residual_network(count, seed)

    def errors_made(cut):
        fused = {first, first + 1} <= {*cut.layers} and str(first) not in cut.outputs
        return {first + 1: 0.5} if fused else {}

    if network.cut([first, first + 1]).outputs == (str(first + 1),):
        assert search_with(network, errors_made)[0].layers == (first, first + 1)


def test_a_slight_error_is_the_answer_only_if_there_is_no_gross_one():
    network = residual_network(900, 0)
    assert search_with(network, lambda cut: {20: 0.004, 700: 0.5})[0].layers == (700,)
    assert search_with(network, lambda cut: {20: 0.004})[0].layers == (20,)
    assert search_with(network, lambda cut: {})[0] is None


def test_large_values_are_exposed_a_few_at_a_time():
    network = residual_network(300, 0, elements=10_000_000)
    found, tried = search_with(network, lambda cut: {250: 0.5})
    assert found.layers == (250,)
    assert max(len(cut.outputs) for cut in tried) < 60
