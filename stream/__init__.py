"""The Kafka worker: wire formats, batching and commits, the Redis cache, metrics."""
