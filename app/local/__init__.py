"""Kafka and Redis on loopback, for `dev`, `demo` and tests. It may import `stream`, `models`."""
