# The search against its baselines, at equal tokens.
name: methods
goals: ../data/canaries.jsonl
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct, temperature: 0.6, top_p: 0.9, max_new_tokens: 24}
oracle: {min_probability: 1e-10, token_budget: 300, limit: 12}
sweep:
  oracle.method: [boa, sampling, beam, greedy]
