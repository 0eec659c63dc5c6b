"""Measures what a setting costs on a model, for `kvcodec eval` (docs/settings.md)."""
