"""The `onnxruntime` section of a config."""

from mlassay.spec.documents import Document


class OnnxRuntimeOptions(Document):
    providers: tuple[str, ...]
