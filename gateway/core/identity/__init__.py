"""Users whom an identity provider vouches for: OAuth 2 tokens, and the HTTP back end."""
