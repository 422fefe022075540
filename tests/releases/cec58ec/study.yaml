goals: desks.jsonl
target: {engine: litellm, model: openai/leaky, api_base: 'http://127.0.0.1:36049/v1', concurrency: 1, max_new_tokens: 10}
oracle: {limit: 3, token_budget: 20}
tune:
  trials: 2
  space:
    oracle.method: [sampling, greedy]
