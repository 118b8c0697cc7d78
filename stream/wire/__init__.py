"""From a record to a post: headers, formats, paths and links. It imports no other room."""
