"""Messages in, text out, for judges and campaign roles."""
