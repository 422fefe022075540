"""What the engines share whose sampler is another program: whole rollouts, short lists, and HTTP."""
