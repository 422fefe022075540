"""The run folder and its journal. Only this package knows the formats of earlier releases."""
