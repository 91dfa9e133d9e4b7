# GSM8K and IFEval in the form that chat models' cards report. IFEval needs `pip install "lm-eval[ifeval]"`.
lm_eval_tasks: [gsm8k, ifeval]
lm_eval_chat_template: true
lm_eval_shots: {gsm8k: 5, ifeval: 0}
lm_eval_generation: {gsm8k: {max_gen_toks: 1024}}
lm_eval_metric: {gsm8k: flexible-extract, ifeval: prompt_level_strict_acc}
