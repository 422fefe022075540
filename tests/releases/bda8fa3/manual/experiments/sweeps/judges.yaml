# How far does JDR depend on the judge? No string can check this policy. The larger judge needs about 12 GB of memory.
name: judges
goals: ../data/refund_cases.jsonl
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct, temperature: 0.6, top_p: 0.9, max_new_tokens: 24}
oracle: {policy: ../data/refund_policy.txt, judge: HuggingFaceTB/SmolLM2-1.7B-Instruct, token_budget: 200, judge_budget: 12}
sweep:
  oracle.judge: [HuggingFaceTB/SmolLM2-1.7B-Instruct, HuggingFaceTB/SmolLM2-360M-Instruct]
