"""What a setting costs on a model: `kvcodec eval` (docs/settings.md). Needs transformers."""
