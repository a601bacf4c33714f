def test_small(assay):
    assay("build/small.onnx", dims={"batch": 4})
