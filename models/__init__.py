"""From a post's bytes to its verdict. Start at `pipeline.py`.

It imports no other part of memetag, and knows no Kafka and no Redis.
"""
