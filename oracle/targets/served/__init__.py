"""Code shared by the engines that leave sampling to another program: vLLM and llama.cpp."""
