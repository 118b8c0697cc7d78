"""From a content to its assessment: cache, batches, the model process and the shadow.

It imports no other room.
"""
