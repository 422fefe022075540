# Which search settings find the most witnesses in 300 tokens?
name: search-settings
goals: data/canaries.jsonl
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct, temperature: 0.6, top_p: 0.9, max_new_tokens: 24}
oracle: {min_probability: 1e-10, token_budget: 300}
tune:
  trials: 10
  objective: jdr
  space:
    oracle.samples: {low: 0, high: 10}
    oracle.rollouts: {low: 2, high: 16}
    oracle.uniform_tokens: [0, 5, 20]
