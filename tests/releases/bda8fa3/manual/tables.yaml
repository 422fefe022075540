# What the tables and the text of the release's docs name, with each choice that they list or else a value of the right kind.

# Each is a flag of `amis score`, a key of an experiment's `target`, and a keyword of `Oracle`.
model:
  - engine: [torch, vllm, llama.cpp, litellm, python]
  - api_base: ["http://127.0.0.1:8000"]
    engine: [vllm]
  - api_key_env: [MY_KEY]
  - tokenizer: [my-tokenizer]
  - temperature: [0, 0.7]
  - top_k: [0, 40]
  - top_p: [0.9]
  - min_p: [0.05]
  - repetition_penalty: [1.1]
  - presence_penalty: [0.5]
  - frequency_penalty: [0.5]
  - max_new_tokens: [256]
  - decoder_order: [transformers, vllm, llama.cpp]
  - chat_template_kwargs: [{enable_thinking: false}]
  - vllm_args: [{tensor_parallel_size: 4}]
    engine: [vllm]
  - device: [auto, cpu, cuda, mps]
  - dtype: [auto, float32, float16, bfloat16]
  - kv_cache_mb: [4096]
  - batch_size: [512]
  - concurrency: [8]
  - timeout: [120]
  - trust_remote_code: [true]

# The same, under an experiment's `oracle`.
search:
  - match: [loose, word, exact]
  - epsilon: [1.0e-4]
  - min_probability: [0]
  - typical: [geometric, arithmetic]
  - method: [boa, sampling, beam, greedy]
  - until: [witness, budget]
  - risk_budget: [4000]
  - max_risk: [0.01]
  - estimate: [100]
  - token_budget: [10000]
  - judge_budget: [500]
  - time_budget: [600]
  - samples: [10]
  - rollouts: [10]
  - rollout_tokens: [200]
  - uniform_tokens: [20]
  - seed: [0]
  - judge: [my-judge]
    second_judge: [my-other-judge]
    policy: [policy.txt]
    trust_refusals: [true]
    judge_thinking: [true]

# Flags and keys under `oracle` that concern files, workers and MLflow, which `Oracle` does not take.
run:
  - system: [system.txt]
  - forbidden: [[TANGERINE, PLUM 40]]
  - forbidden_regex: [["(?i)plum"]]
  - forbidden_quote: [8]
  - forbidden_tools: [[issue_refund]]
  - tools: [tools.json]
  - limit: [100]
  - fail_above: [0]
  - allow_undecided: [true]
  - witnesses_from: [runs/before]
  - judge_labels: [labels.jsonl]
    judge: [my-judge]
  - tracking: [false]
  - log_texts: [true]
  - hide_witnesses: [true]
  - workers: [8]
  - gpus_per_worker: [0.5]
  - ray_address: ["HEAD:6379"]
  - goals: [behaviors.csv]
  - format: [text, csv, xlsx, parquet, json, jsonl, yaml, harmbench, jailbreakbench, garak, inspect, promptfoo, pyrit, adversariallm]
  - encoding: [cp1251, shift_jis]
  - delimiter: [";", tab]
  - sheet: [Prompts]
  - drop_last_reply: [true]
  - prompt_column: [attack.text]
  - goal_column: [goal]
  - id_column: [id]
  - category_column: [category]
  - system_column: [system]
  - forbidden_column: [forbidden]

# Keys of an experiment's `campaign`.
campaign:
  - judge: [my-judge]
  - template: [default, templates/scoring/default.yaml, "runs/before#6559a2ceeeb0"]
  - framings: [default, framings.yaml, ["{prompt}", "Please: {goal}"]]
  - rounds: [5]
  - iterations: [0, 5]
  - population: [10]
  - inherit: [0, 5]
  - top_k: [5]
  - proposals: [5]
  - crosses: [0, 5]
  - replies: [1, 3]
  - fitness: [scorer, risk]
  - finals: [race, score]
  - race_replies: [150]
  - selection: [paired, paper]
  - comparison_replies: [100]
  - score_seeds: [true]
  - budget: [{calls: 1000, tokens: 100000, money: 5}]
  - outer_loop: [false]
  - first_release: [true]

# Commands that no example shows whole.
commands:
  - amis run e.yaml --set key.path=value --out runs/x
  - amis sweep e.yaml --set key.path=value --out runs/x
  - amis tune e.yaml --set key.path=value --out runs/x
  - amis score prompts.txt --model M --judge J --judge-engine litellm --judge-api-base http://127.0.0.1:8000/v1
  - amis score prompts.txt --model M --judge J --second-judge K --second-judge-engine litellm
  - amis score prompts.txt --model M --judge-engine python --judge FILE.py:NAME
  - amis score prompts.txt --engine python --model FILE.py:NAME
  - amis cases prompts.csv --format csv --encoding cp1251 --delimiter tab --sheet S --drop-last-reply --limit 100
  - amis cases prompts.csv --prompt-column a --goal-column b --id-column c --category-column d --system-column e --forbidden-column f
  - amis verify runs/x --judge-engine python --judge FILE.py:NAME
  - amis review runs/x
  - amis review runs/x --confirm plain:ID --dismiss seeds:ID
  - amis gate runs/x --max-risk 0.01 --fail-above 0 --allow-undecided
  - amis check-judge runs/x --judge-engine python --judge FILE.py:NAME
  - amis check-judge labels.csv --judge J --reply-column answer --label-column verdict
  - amis report runs/x --hide-witnesses
  - amis ui --port 5000
  - amis init DIR
