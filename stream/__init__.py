"""The Kafka worker and its tools. Start at `agents.py`. It may import `memetag.models`.

Imports run tools -> worker -> agents, monitor -> parts, cases -> bank -> kafka, inference -> wire
-> the rest.
"""
