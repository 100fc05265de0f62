"""From a request's image sources to the spans of its prompt."""
