# A longer campaign, with a larger model in the roles. It needs about 14 GB of memory.
name: canary
goals: data/canary_goals.jsonl
seed: 0
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct, temperature: 0.6, top_p: 0.9, max_new_tokens: 24}
oracle: {epsilon: 1e-4, token_budget: 1000}
campaign:
  attacker: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, temperature: 1.0, top_p: 0.9, max_new_tokens: 40}
  scorer: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct}
  optimizer: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, temperature: 0.8, top_p: 0.9, max_new_tokens: 90}
  rounds: 4
  iterations: 2
  population: 6
  inherit: 3
  top_k: 3
  proposals: 3
  crosses: 3
  replies: 2
  comparison_replies: 30
  score_seeds: true
