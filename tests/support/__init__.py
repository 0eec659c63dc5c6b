"""Data, references and helpers that several test files share."""
