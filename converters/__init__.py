"""The offline jobs. They need no torch, no GPU and no model code."""

from converters.converting import convert
from converters.exports.exporting import Export, export
from converters.resharding import reshard
from converters.result import Result

__all__ = ["Export", "Result", "convert", "export", "reshard"]
