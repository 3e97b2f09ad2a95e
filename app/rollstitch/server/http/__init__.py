"""What every route shares: access, negotiation, and one request with its reply."""
