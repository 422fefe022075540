"""What the targets that give only whole replies share: LiteLLM and Python."""
