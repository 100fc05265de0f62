"""The indexer of DeepSeek's sparse attention: its scores and their top-k."""
