"""Measures what a setting costs on a model, for `kvcodec eval` (docs/evaluation.md)."""
