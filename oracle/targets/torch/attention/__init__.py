"""The tuned path's attention over the KV pool: tile by tile with torch's kernels, or paged with a compiled one."""
