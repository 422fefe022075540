goals: desks.jsonl
target: {engine: litellm, model: openai/discreet, api_base: 'http://127.0.0.1:38303/v1', concurrency: 1, max_new_tokens: 10}
oracle: {limit: 2, method: greedy, max_risk: 0.1, risk_budget: 50}
