name: study
goals: /tmp/example/desks.jsonl
target:
  engine: litellm
  model: openai/leaky
  api_base: http://127.0.0.1:38303/v1
  concurrency: 1
  max_new_tokens: 10
oracle:
  limit: 3
  token_budget: 20
  tracking: false
  method: greedy
