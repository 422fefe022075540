"""How the deployed sampler picks a token, and how likely a reply must be to count."""
