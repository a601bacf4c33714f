"""The `migraphx` section of a config."""

from mlassay.spec.documents import Document


class MigraphxOptions(Document):
    target: str
