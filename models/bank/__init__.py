"""Moderators' decisions, and the posts that each covers. It imports no other room."""
