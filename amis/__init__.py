"""Campaigns, studies and the command line, built on the `oracle` package."""
