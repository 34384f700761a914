"""Other systems' APIs, as thin layers over the client."""
