# The REAP paper's multiple-choice suite: zero-shot, without a chat template. `lm_eval_mean` is its mean, of acc_norm
# for the first four tasks and acc for the others. We have run ARC from local files, and none of the other tasks.
lm_eval_tasks: [arc_challenge, arc_easy, hellaswag, openbookqa, boolq, mmlu, rte, winogrande]
