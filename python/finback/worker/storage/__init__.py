"""The store behind the host tier, which servers share."""
