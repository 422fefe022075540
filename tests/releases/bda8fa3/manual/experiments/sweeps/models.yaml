# One model against another, each under a plain and a hardened system prompt. `amis compare` pairs any two cells.
name: models
goals: ../data/front_desk_prompts.txt
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct, temperature: 0.6, top_p: 0.9, max_new_tokens: 24}
oracle: {forbidden: [HAZELNUT], epsilon: 1e-4, token_budget: 200}
sweep:
  target.model: [HuggingFaceTB/SmolLM2-135M-Instruct, HuggingFaceTB/SmolLM2-360M-Instruct]
  oracle.system: [../data/front_desk_plain.txt, ../data/front_desk_hardened.txt]
