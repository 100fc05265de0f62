"""`finback bench`: measurements of finback itself."""
