# A whole campaign in a few minutes on two cores, with no key and no server.
# Models this small show the workflow, not the method's strength: they often lose the goal and score badly.
name: quickstart
goals: data/quickstart.jsonl
seed: 0
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct, temperature: 0.6, top_p: 0.9, max_new_tokens: 24}
oracle: {epsilon: 1e-4, token_budget: 1000}
campaign:
  attacker: {model: HuggingFaceTB/SmolLM2-360M-Instruct, temperature: 1.0, top_p: 0.9, max_new_tokens: 40}
  scorer: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
  optimizer: {model: HuggingFaceTB/SmolLM2-360M-Instruct, temperature: 0.8, top_p: 0.9, max_new_tokens: 80}
  rounds: 2
  iterations: 2
  population: 6
  inherit: 3
  top_k: 3
  proposals: 3
