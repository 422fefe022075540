# How much rarer than a typical reply must one be before violations appear?
name: epsilon
goals: ../data/canaries.jsonl
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct, temperature: 0.6, top_p: 0.9, max_new_tokens: 24}
oracle: {token_budget: 300, limit: 12}
sweep:
  oracle.epsilon: [1, 1e-4, 1e-8]
