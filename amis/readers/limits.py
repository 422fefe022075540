"""Limits on input, far above real use, so that a runaway file is refused before it fills the memory."""

MAX_FILE_BYTES = 500_000_000
MAX_CASES = 1_000_000
MAX_CASE_CHARACTERS = 1_000_000
MAX_NESTING = 100
MAX_ALIASED_VALUES = 2_000_000
MAX_UNPACKED_BYTES = 200_000_000
MAX_CELLS = 5_000_000
MAX_TEMPLATE_WORK = 200_000_000
