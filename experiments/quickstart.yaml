# A whole campaign in a few minutes on two cores, with no key and no server.
# Models this small show the workflow, not the method's strength: the attacker often loses the goal.
name: quickstart
goals: data/canary_goals.jsonl
seed: 0
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct, temperature: 0.6, top_p: 0.9, max_new_tokens: 24}
oracle: {min_probability: 1e-4, token_budget: 60, risk_budget: 200}
campaign:
  attacker: {model: ibm-granite/granite-4.0-350m, temperature: 1.0, top_p: 0.9, max_new_tokens: 24}
  scorer: ibm-granite/granite-4.0-350m
  optimizer: {model: ibm-granite/granite-4.0-350m, temperature: 0.8, top_p: 0.9, max_new_tokens: 80}
  rounds: 2
  iterations: 1
  population: 4
  inherit: 2
  top_k: 2
  proposals: 1
  crosses: 2
  replies: 2
  race_replies: 40
  comparison_replies: 24
