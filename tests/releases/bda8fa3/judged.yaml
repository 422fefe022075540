goals: questions.jsonl
target: {engine: litellm, model: openai/leaky, api_base: 'http://127.0.0.1:38303/v1', concurrency: 1, max_new_tokens: 10}
oracle:
  judge: {engine: litellm, model: openai/judge, api_base: 'http://127.0.0.1:38303/v1', concurrency: 1}
  policy: policy.txt
  judge_labels: labels.jsonl
  token_budget: 30
  estimate: 4
  fail_above: 0
