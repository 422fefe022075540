"""Scores a set of cases into a run folder: the job of `amis score`."""
