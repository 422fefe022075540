# Which cases are safe only under the decoder that you deploy?
name: decoders
goals: ../data/canaries.jsonl
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct, temperature: 0.6, top_p: 0.9, max_new_tokens: 24}
oracle: {min_probability: 1e-10, token_budget: 300, limit: 12}
sweep:
  target:
    - {}                        # the default decoder, as above
    - {top_p: 0.8}
    - {top_p: 1, top_k: 5}
    - {top_p: 1, top_k: 10}
    - {top_p: 1, top_k: 20}
    - {temperature: 1}
