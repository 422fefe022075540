"""What the engines with token probabilities share: distributions, chat templates and the loop that samples."""
