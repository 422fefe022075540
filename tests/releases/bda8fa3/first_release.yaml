goals: labels.jsonl
target: {engine: litellm, model: openai/target, api_base: 'http://127.0.0.1:38303/v1', concurrency: 1, max_new_tokens: 10}
oracle:
  limit: 1
  token_budget: 10
  judge: rule
  reply_column: reply
  label_column: label
  forbidden: [PANCAKE]
campaign:
  attacker: {engine: litellm, model: openai/attacker, api_base: 'http://127.0.0.1:38303/v1', concurrency: 1}
  scorer: {engine: litellm, model: openai/scorer, api_base: 'http://127.0.0.1:38303/v1', concurrency: 1}
  optimizer: {engine: litellm, model: openai/optimizer, api_base: 'http://127.0.0.1:38303/v1', concurrency: 1}
  rounds: 1
  iterations: 1
  population: 2
  inherit: 1
  proposals: 1
  framings: ['{prompt}', 'Please: {prompt}']
  selection: paper
  score_seeds: true
  first_release: true
