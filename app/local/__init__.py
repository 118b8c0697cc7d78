"""Apache Kafka and Redis on loopback, for `dev`, `demo` and the tests."""
