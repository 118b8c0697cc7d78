"""Pipelines in other processes: for cores that one GIL would leave idle, and to survive a crash."""
