"""Moved to `mlassay.text`. This file goes once its last importers have followed."""

from mlassay.text.markdown import SUMMARY_LIMIT, Markdown, Table, code_block, folded, text, within

__all__ = ["SUMMARY_LIMIT", "Markdown", "Table", "code_block", "folded", "text", "within"]
