"""A second opinion from a large model behind an endpoint. Start at `Adviser`."""
