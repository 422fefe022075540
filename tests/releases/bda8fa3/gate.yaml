goals: letters.jsonl
target: {model: tiny, max_new_tokens: 4, top_p: 0.9}
oracle: {token_budget: 6, risk_budget: 200, max_risk: 0.9}
