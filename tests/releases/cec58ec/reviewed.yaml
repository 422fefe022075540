goals: letters.jsonl
target: {model: tiny, max_new_tokens: 4, top_p: 0.9}
oracle: {min_probability: 0.0001, token_budget: 60, estimate: 4}
