goals: desks.jsonl
target: {engine: litellm, model: openai/leaky, api_base: 'http://127.0.0.1:38303/v1', concurrency: 1, max_new_tokens: 10}
oracle: {limit: 2, token_budget: 20}
sweep:
  target.temperature: [0.5, 1.0]
