"""Measuring bundles, the report, the card and promotion. It may import `data`."""
