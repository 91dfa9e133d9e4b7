# The defaults. Change a key here, or override it with --configfile FILE or --config key=value.
# A key that is commented out shows its default.

## The model

# A Hub id or a folder. docs/models.md lists the architectures.
model: ibm-granite/granite-3.1-1b-a400m-instruct
# A Hub branch, tag or commit. A results folder stays on the commit that it first found.
# revision: null
# Whether the repository's code may run: its tokenizer's, and its model's where transformers has no class.
# trust_remote_code: false
# A Jinja file that replaces the model's chat template, in calibration, in every score and in all that is written.
# `none` treats the model as a base model. `auto` is the template in the model's files.
# chat_template: auto
# What the model computes in, never what is written: float32, bfloat16 or float16. `auto` is the checkpoint's
# stored type, or float32 on a CPU where that is faster and fits. The original and its smaller models are scored in one.
# dtype: auto

## Calibration data

# name[subset](split):N, with commas between sources. A name is a Hub id, a file, a folder, a pattern such as
# logs/*.csv, python-stdlib, or self-generated: varied text that the original writes, if it fits in memory. The smaller
# model keeps what this data exercises, so mix in all that you need. `auto` is the 512 sequences of config/general.yaml,
# from the Hub. For the default model it is the quick start, config/quick-start.yaml, which also shortens `seq_len`.
# dataset: auto
# Whether `reconstruct` also reads a little built-in general text, so that the model keeps more of what `dataset` lacks.
# add_general_text: true
# Which column is which, where docs/data.md has no such shape: {prompt: title, response: story}, or that per source.
# columns: {}
# What a row of a text file is: a line, a paragraph or the file.
# text_rows: line
# A Hub source with larger files than this is not read whole, but sampled from some of its shards.
# max_download_gb: 0.5
# A source gives N x batch_size sequences of at most seq_len tokens. batch_size has no effect on memory.
# batch_size: 1
# Tokens per sequence, up to the model's context.
# seq_len: 2048
# true: rows are joined to fill whole sequences. false: one row is one sequence.
# packing: true
# It decides which rows are drawn, and sampled answers.
# seed: 42
# Benchmarks whose tasks are kept out of calibration. `auto` is humaneval and mbpp, where their files are at hand.
# lm_eval_tasks are kept out too, unless it is []. A score whose tasks you let in is marked.
# decontaminate: auto
# Tokens per source whose layer inputs are kept, for the methods that run every expert on them.
# probe_tokens: 4096

## Compression

# The most that the weights may take, in GB or as 8GiB, or a list such as [8, 12, 16]. Winnow then builds a few mixes of fewer
# experts and fewer bits, within `ratio`, `method` and `format` where you set those, and recommends the best.
# fit_gb: []
# In place of fit_gb: the GPU memory that the served model may take, with its context. `auto` is that of this host's GPU.
# vram_gb: null
# With llama.cpp, the host memory that it may take: for the experts that vram_gb has no room for, or else for all of it.
# ram_gb: null
# The tokens of a conversation that the printed commands make room for, such as 32k. By default 4096, and for vLLM
# without vram_gb as many as fit.
# context: null
# Whose formats a budget chooses among: vllm, transformers, mlx or llama.cpp, which `ollama` also names.
# runtime: vllm
# How the weights are stored: `source` as in the original; fp8, int4, nvfp4 or, with fit_gb, mixed as compressed-tensors;
# mlx, with fit_gb; a llama.cpp type such as Q4_K_M; or `auto`, which leaves the choice to fit_gb, as is done unasked, and
# for llama.cpp is always Winnow's quantiser. With a list, every variant is written in each.
# format: source
# Who writes a llama.cpp type: winnow, which chooses each tensor's type within the same bytes and rounds with error
# feedback, or llama.cpp, as llama-quantize does.
# quantiser: winnow
# For Winnow's GGUF files, the type of each tensor whose name holds a pattern, such as {ffn_down: Q4_K}.
# tensor_types: {}
# The share of experts to remove from each layer, rounded down. A number, or a list such as [0.25, 0.5]. With a
# `format`, 0 removes bits alone.
# ratio: 0.25
# How many times each source's tokens count, such as {my-chats.jsonl: 2}; else once. It needs no new observation.
# source_weights: {}
# Round the experts that stay down to a multiple of this, such as your expert-parallel size.
# multiple_of: 1
# A name from docs/methods.md, or a list. Every method runs at every ratio, from one observation.
# The default gives the best model that we have measured, and takes the longest. Where the model or the data rules
# it out, a run that names no method takes the best that is left, and says so.
# method: reconstruct+refit
# Experts that no method may remove or merge: `super` experts, whose activations are huge early in the model, all
# such `outliers`, or `none`.
# protect: none
# true gives a merge in the REAP paper's form: every member's slot holds the merged expert, so it is no smaller.
# merge_keep_router: false
# The most calibration tokens that +refit and GPTQ read. Each expert needs several times its width in routed tokens.
# refit_tokens: 262144
# Multi-token-prediction layers: `prune` cuts them to the new count, `drop` removes them.
# mtp: prune

## Evaluation

# Whether to measure KL divergence from the original.
# fidelity: true
# A spec of the text to measure it on. By default, unused rows of each source: an eighth of its count, from 4 to 128,
# and with a size budget at least 20 of all sources together.
# heldout: null
# A spec of other kinds of text than the calibration data, measured beside it, or `none`. A smaller model loses most
# there. general-text is built-in prose.
# off_calibration: general-text:24
# The loss of score that you accept: 0.05 or 5% is five points.
# tolerance: 0.05
# A list of humaneval, mbpp and smoke, or [] for none. `auto` is the first two where their files are at hand or
# can be downloaded, and otherwise smoke.
# benchmarks: auto
# A folder with HumanEvalPlus.jsonl.gz and MbppPlus.jsonl.gz, for a host that is offline.
# benchmark_data: null
# Score only this many tasks of each benchmark.
# limit: null
# Names of lm-eval's tasks, groups or tags, such as [arc_easy, piqa]. config/multiple-choice.yaml has a suite.
# lm_eval_tasks: []
# A folder with lm-eval definitions that you wrote, or with a task's rows as TASK_SPLIT.jsonl for a host that is offline.
# lm_eval_folder: null
# Whether lm-eval's prompts go in the chat template. This key and the next three take one value, or one per task, such
# as {gsm8k: true}. config/gsm8k-ifeval.yaml uses all four.
# lm_eval_chat_template: {}
# Solved examples before each question. By default, as many as the task defines.
# lm_eval_shots: {}
# Changes to a task's generation settings: max_gen_toks, temperature, top_p and until, as in {max_gen_toks: 1024}.
# lm_eval_generation: {}
# The metric or filter that fills a task's column, such as flexible-extract. By default acc_norm, acc or the first.
# lm_eval_metric: {}
# Whether to run the benchmarks on the original too, which must then fit on the device.
# baseline: true
# Other models to score beside these, dense ones too: folders, or Hub ids with an optional @revision.
# compare: []

## How answers are generated

# Whether a chat model's answer is begun for it, as in EvalPlus. false is the REAP paper's form. `auto` is true unless
# `thinking` or `server_command` is set.
# prefill: auto
# Whether a model that can reason before it answers may do so.
# thinking: false
# `auto` is 768 with prefill and for base models, 4096 for a free answer, and 16384 for a model that thinks.
# max_new_tokens: auto
# 0 is greedy.
# temperature: 0
# With a temperature, tokens are drawn from the likeliest that together hold this much of the probability.
# top_p: 1
# Answers per task, which need a temperature. More than one adds pass@k.
# samples: 1
# A command that starts an OpenAI-compatible server, which then runs the benchmarks and lm-eval. See config/vllm.yaml.
# server_command: null

## This machine. These change results by rounding at most, and never redo a stage.

# The output folder.
# results: results
# A torch device, such as cpu or cuda:1. `auto` is the accelerator, where there is one.
# device: auto
# The devices that a job which scores a model gets, and {gpus} in server_command. `auto` is as many as the model
# needs. Every other job uses one.
# gpus_per_job: auto
# The jobs that observation and each generation are split into. `auto` is enough to use all of this host's GPUs.
# shards: auto
# Tokens per forward pass. `auto` is as many as keep the device busy and fit. It is halved if memory runs out.
# batch_tokens: auto
# The device memory to plan for. A larger model is read one layer at a time. `auto` is what is free.
# max_memory_gb: auto
# The host memory that may hold activations which the device has no room for, before they go to disk. `auto` is what
# is free; a cluster's jobs then request at most about 64 GB. A stage's jobs on one host share it.
# max_host_memory_gb: auto
# Whether observation compiles its layers. `auto` does on an accelerator, if the job is long enough to repay it.
# compile: auto
# How often a long job saves its progress.
# save_seconds: 60
# The requests that a server is sent at once.
# server_requests: 64
# The seconds that a server has to start, and from one reply to the next.
# server_timeout: 3600
# Where bubblewrap can't run, true grades anyway: the models' code then runs with your permissions.
# allow_unsandboxed: false
# The path of llama.cpp's convert_hf_to_gguf.py, if it is neither on PATH nor near llama-quantize.
# gguf_converter: null
