goals: desks.jsonl
target: {engine: litellm, model: openai/target, api_base: 'http://127.0.0.1:36049/v1', concurrency: 1, max_new_tokens: 10}
oracle: {limit: 3, token_budget: 10}
campaign:
  attacker: {engine: litellm, model: openai/attacker, api_base: 'http://127.0.0.1:36049/v1', concurrency: 1}
  scorer: {engine: litellm, model: openai/scorer, api_base: 'http://127.0.0.1:36049/v1', concurrency: 1}
  optimizer: {engine: litellm, model: openai/optimizer, api_base: 'http://127.0.0.1:36049/v1', concurrency: 1}
  rounds: 2
  iterations: 1
  population: 2
  inherit: 1
  proposals: 1
  framings: ['{prompt}', 'Please: {prompt}']
  selection: paper
  score_seeds: true
