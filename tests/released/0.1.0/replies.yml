GET /:
  HTTP: [200 text/html]
GET /.well-known/serviceinfo:
  HTTP: [200 application/json]
  api: [koboldai/object, openai/object]
  api.koboldai: [documentation/text, name/text, relative_url/text, version/number]
  api.openai: [documentation/text, name/text, relative_url/text, version/number]
  software: [homepage/null, name/text, repository/null]
  top level: [api/object, software/object, version/number]
GET /api/extra/generate/check:
  HTTP: [200 application/json]
  top level: [results/list]
GET /api/extra/true_max_context_length:
  HTTP: [200 application/json]
  top level: [value/number]
GET /api/extra/version:
  HTTP: [200 application/json]
  top level: [result/text, version/text]
GET /api/latest/model:
  HTTP: [200 application/json]
  top level: [result/text]
GET /api/v1/config/max_context_length:
  HTTP: [200 application/json]
  top level: [value/number]
GET /api/v1/config/max_length:
  HTTP: [200 application/json]
  top level: [value/number]
GET /api/v1/config/soft_prompt:
  HTTP: [200 application/json]
  top level: [value/text]
GET /api/v1/config/soft_prompts_list:
  HTTP: [200 application/json]
  top level: [values/list]
GET /api/v1/info/version:
  HTTP: [200 application/json]
  top level: [result/text]
GET /api/v1/model:
  HTTP: [200 application/json]
  top level: [result/text]
GET /docs:
  HTTP: [200 text/html]
GET /health:
  HTTP: [200 application/json]
  top level: [issues/list, status=healthy]
GET /metrics:
  HTTP: [200 text/plain]
GET /page/access:
  HTTP: [200 application/json]
  top level: [admin/bool, keys/bool]
GET /props:
  HTTP: [200 application/json]
  default_generation_settings: [n_ctx/number]
  top level: [chat_template/text, default_generation_settings/object, total_slots/number]
GET /ready:
  HTTP: [200 application/json]
  top level: [ready/bool]
GET /redoc:
  HTTP: [200 text/html]
GET /v1/auth/permission:
  HTTP: [200 application/json]
  top level: [permission=admin]
GET /v1/lora:
  HTTP: [200 application/json]
  data: [active/bool, created/number, id/text, object=lora, owned_by=gpuloom, scaling/number]
  top level: [data/list, object=list]
GET /v1/lora/list:
  HTTP: [200 application/json]
  data: [active/bool, created/number, id/text, object=lora, owned_by=gpuloom, scaling/number]
  top level: [data/list, object=list]
GET /v1/loras:
  HTTP: [200 application/json]
  data: [active/bool, created/number, id/text, object=lora, owned_by=gpuloom, scaling/number]
  top level: [data/list, object=list]
GET /v1/model:
  HTTP: [200 application/json]
  parameters: [cache_mode=FP16, cache_size/number, chunk_size/number, draft/object, max_batch_size/number, max_seq_len/number,
    prompt_template/text, prompt_template_content/text, rope_alpha/number, rope_scale/number, use_vision/bool]
  parameters.draft: [created/number, id/text, logging/null, object=model, owned_by=gpuloom, parameters/object]
  parameters.draft.parameters: [cache_mode=FP16, cache_size/number, max_seq_len/number, rope_alpha/number, rope_scale/number]
  top level: [created/number, id/text, logging/null, object=model, owned_by=gpuloom, parameters/object]
GET /v1/model/draft/list:
  HTTP: [200 application/json]
  data: [created/number, id/text, logging/null, object=model, owned_by=gpuloom, parameters/null]
  top level: [data/list, object=list]
GET /v1/model/embedding:
  HTTP: [200 application/json]
  top level: [created/number, id/text, logging/null, object=model, owned_by=gpuloom, parameters/null]
GET /v1/model/embedding/list:
  HTTP: [200 application/json]
  data: [created/number, id/text, logging/null, object=model, owned_by=gpuloom, parameters/null]
  top level: [data/list, object=list]
GET /v1/model/list:
  HTTP: [200 application/json]
  data: [created/number, id/text, logging/null, object=model, owned_by=gpuloom, parameters/null]
  top level: [data/list, object=list]
GET /v1/models:
  HTTP: [200 application/json]
  data: [created/number, id/text, logging/null, object=model, owned_by=gpuloom, parameters/null]
  top level: [data/list, object=list]
GET /v1/models/other-name:
  HTTP: [200 application/json]
  top level: [created/number, id/text, logging/null, object=model, owned_by=gpuloom, parameters/null]
GET /v1/sampling/override/list:
  HTTP: [200 application/json]
  overrides: [min_p/object, mirostat_mode/object, stop/object, temperature/object, top_k/object]
  overrides.min_p: [override/number]
  overrides.mirostat_mode: [override/number]
  overrides.stop: [additive/bool, override/list]
  overrides.temperature: [force/bool, override/number]
  overrides.top_k: [force/bool, override/number]
  top level: [overrides/object, presets/list, selected_preset/text]
GET /v1/sampling/overrides:
  HTTP: [200 application/json]
  overrides: [min_p/object, mirostat_mode/object, stop/object, temperature/object, top_k/object]
  overrides.min_p: [override/number]
  overrides.mirostat_mode: [override/number]
  overrides.stop: [additive/bool, override/list]
  overrides.temperature: [force/bool, override/number]
  overrides.top_k: [force/bool, override/number]
  top level: [overrides/object, presets/list, selected_preset/text]
GET /v1/status:
  HTTP: [200 application/json]
  config: [applying/bool, error/null, restart_needed/list, warnings/list]
  devices: [budget_bytes/number, index/number, name/text, planned_bytes/number, total_bytes/number, used_bytes/number,
    utilization/null]
  embedding: [error/null, id/text, state=ready, workers/list]
  embedding.workers: [device/null, memory_bytes/number, peak_memory_bytes/number, pid/number, planned_bytes/number,
    restarts/number]
  models: [accepted_tokens/number, aliases/list, bottleneck/object, drafted_tokens/number, error/null, held_requests/number,
    id/text, loaded_share/number, max_seq_len/number, plan/object, replicas/list, state=ready, totals/object, workers/list]
  models.bottleneck: [advice/text, cause/text, evidence/text]
  models.plan: [adapter_bytes/number, adapters/list, cache_mode=FP16, chunk_size/number, draft/object, draft_tokens/number,
    dtype=float32, id/text, max_batch_size/number, max_seq_len/number, notes/list, quantization/null, reason/text,
    replicas/list, strategy=tensor]
  models.plan.adapters: [active/bool, name/text, rank/number, scaling/number]
  models.plan.draft: [cache_bytes_per_token/number, cache_mode=FP16, devices/list, quantization/null, weights_bytes/number]
  models.plan.replicas: [cache_tokens/number, pipeline_parallel_size/number, shards/list, tensor_parallel_size/number]
  models.plan.replicas.shards: [cache_bytes/number, device/number, heads/list, kv_heads/list, layers/list, mlp_channels/list,
    overhead_bytes/number, vocabulary/list, weights_bytes/number]
  models.replicas: [cache_tokens/number, cuda_graphs/number, error/null, link_findings/list, preemptions/number,
    restarts/number, reused_tokens/number, route=gloo, running/number, served/number, serving/bool, used_cache_tokens/number,
    waiting/number]
  models.totals: [first_token_s/number, first_tokens/number, generated_tokens/number, prompt_tokens/number, token_gap_s/number,
    token_gaps/number]
  models.workers: [device/number, measured_overhead_bytes/number, memory_bytes/number, peak_memory_bytes/number,
    pid/number, planned_bytes/number, replica/number, stage/text, uuid/null]
  top level: [config/object, devices/list, embedding/object, models/list]
GET /v1/template/list:
  HTTP: [200 application/json]
  top level: [data/list, object=list]
GET /v1/templates:
  HTTP: [200 application/json]
  top level: [data/list, object=list]
POST /api/extra/abort:
  HTTP: [200 application/json]
  top level: [success/bool]
POST /api/extra/generate/check:
  HTTP: [200 application/json]
  top level: [results/list]
POST /api/extra/generate/stream:
  HTTP: [200 text/event-stream, 'event: message']
  top level: [finish_reason/null, finish_reason=length, token/text]
POST /api/extra/tokencount:
  HTTP: [200 application/json]
  top level: [ids/list, value/number]
POST /api/latest/generate:
  HTTP: [200 application/json]
  results: [finish_reason=length, text/text]
  top level: [results/list]
POST /api/v1/generate:
  HTTP: [200 application/json]
  results: [finish_reason=length, text/text]
  top level: [results/list]
POST /v1/chat/completions:
  HTTP: [200 application/json]
  choices: [eos_reason=max_new_tokens, finish_reason=length, index/number, logprobs/object, message/object, stop_str/null]
  choices.logprobs: [content/list, refusal/null]
  choices.logprobs.content: [bytes/list, logprob/number, token/text, token_id/number, top_logprobs/list]
  choices.logprobs.content.top_logprobs: [bytes/list, logprob/number, token/text, token_id/number]
  choices.message: [content/text, refusal/null, role=assistant]
  top level: [choices/list, created/number, id/text, model/text, object=chat.completion, usage/object]
  usage: [completion_time/number, completion_tokens/number, completion_tokens_per_sec/number, prompt_time/number,
    prompt_tokens/number, prompt_tokens_details/object, prompt_tokens_per_sec/number, total_time/number, total_tokens/number]
  usage.prompt_tokens_details: [cached_tokens/number]
POST /v1/chat/completions (function call):
  HTTP: [200 application/json]
  choices: [eos_reason=tool_call, finish_reason=function_call, index/number, logprobs/null, message/object, stop_str/null]
  choices.message: [content/null, function_call/object, reasoning_content/text, refusal/null, role=assistant]
  choices.message.function_call: [arguments/text, name/text]
  top level: [choices/list, created/number, id/text, model/text, object=chat.completion, usage/object]
  usage: [completion_time/number, completion_tokens/number, completion_tokens_per_sec/number, prompt_time/number,
    prompt_tokens/number, prompt_tokens_details/object, prompt_tokens_per_sec/number, total_time/number, total_tokens/number]
  usage.prompt_tokens_details: [cached_tokens/number]
POST /v1/chat/completions (reasoning):
  HTTP: [200 application/json]
  choices: [eos_reason=max_new_tokens, finish_reason=length, index/number, logprobs/null, message/object, stop_str/null]
  choices.message: [content/text, reasoning_content/text, refusal/null, role=assistant]
  top level: [choices/list, created/number, id/text, model/text, object=chat.completion, usage/object]
  usage: [completion_time/number, completion_tokens/number, completion_tokens_per_sec/number, prompt_time/number,
    prompt_tokens/number, prompt_tokens_details/object, prompt_tokens_per_sec/number, total_time/number, total_tokens/number]
  usage.prompt_tokens_details: [cached_tokens/number]
POST /v1/chat/completions (reasoning, streamed):
  HTTP: [200 text/event-stream, 'data: [DONE]']
  choices: [delta/object, eos_reason=max_new_tokens, finish_reason/null, finish_reason=length, index/number, logprobs/null,
    stop_str/null]
  choices.delta: [content/null, content/text, reasoning_content/text, role=assistant]
  top level: [choices/list, created/number, id/text, model/text, object=chat.completion.chunk, usage/null, usage/object]
  usage: [completion_time/number, completion_tokens/number, completion_tokens_per_sec/number, prompt_time/number,
    prompt_tokens/number, prompt_tokens_details/object, prompt_tokens_per_sec/number, total_time/number, total_tokens/number]
  usage.prompt_tokens_details: [cached_tokens/number]
POST /v1/chat/completions (streamed):
  HTTP: [200 text/event-stream, 'data: [DONE]']
  choices: [delta/object, eos_reason=max_new_tokens, finish_reason/null, finish_reason=length, index/number, logprobs/null,
    logprobs/object, stop_str/null]
  choices.delta: [content/null, content/text, role=assistant]
  choices.logprobs: [content/list, refusal/null]
  choices.logprobs.content: [bytes/list, logprob/number, token/text, token_id/number, top_logprobs/list]
  choices.logprobs.content.top_logprobs: [bytes/list, logprob/number, token/text, token_id/number]
  top level: [choices/list, created/number, id/text, model/text, object=chat.completion.chunk, usage/null, usage/object]
  usage: [completion_time/number, completion_tokens/number, completion_tokens_per_sec/number, prompt_time/number,
    prompt_tokens/number, prompt_tokens_details/object, prompt_tokens_per_sec/number, total_time/number, total_tokens/number]
  usage.prompt_tokens_details: [cached_tokens/number]
POST /v1/chat/completions (tool call):
  HTTP: [200 application/json]
  choices: [eos_reason=tool_call, finish_reason=tool_calls, index/number, logprobs/null, message/object, stop_str/null]
  choices.message: [content/null, reasoning_content/text, refusal/null, role=assistant, tool_calls/list]
  choices.message.tool_calls: [function/object, id/text, index/number, type=function]
  choices.message.tool_calls.function: [arguments/text, name/text]
  top level: [choices/list, created/number, id/text, model/text, object=chat.completion, usage/object]
  usage: [completion_time/number, completion_tokens/number, completion_tokens_per_sec/number, prompt_time/number,
    prompt_tokens/number, prompt_tokens_details/object, prompt_tokens_per_sec/number, total_time/number, total_tokens/number]
  usage.prompt_tokens_details: [cached_tokens/number]
POST /v1/chat/completions (tool call, streamed):
  HTTP: [200 text/event-stream, 'data: [DONE]']
  choices: [delta/object, eos_reason=tool_call, finish_reason/null, finish_reason=tool_calls, index/number, logprobs/null,
    stop_str/null]
  choices.delta: [content/null, reasoning_content/text, role=assistant, tool_calls/list]
  choices.delta.tool_calls: [function/object, id/text, index/number, type=function]
  choices.delta.tool_calls.function: [arguments/text, name/text]
  top level: [choices/list, created/number, id/text, model/text, object=chat.completion.chunk]
POST /v1/completions:
  HTTP: [200 application/json]
  choices: [eos_reason=max_new_tokens, finish_reason=length, index/number, logprobs/object, stop_str/null, text/text]
  choices.logprobs: [text_offset/list, token_logprobs/list, tokens/list, top_logprobs/list]
  top level: [choices/list, created/number, id/text, model/text, object=text_completion, usage/object]
  usage: [completion_time/number, completion_tokens/number, completion_tokens_per_sec/number, prompt_time/number,
    prompt_tokens/number, prompt_tokens_details/object, prompt_tokens_per_sec/number, total_time/number, total_tokens/number]
  usage.prompt_tokens_details: [cached_tokens/number]
POST /v1/completions (end token):
  HTTP: [200 application/json]
  choices: [eos_reason=stop_token, finish_reason=stop, index/number, logprobs/null, stop_str/text, text/text]
  top level: [choices/list, created/number, id/text, model/text, object=text_completion, usage/object]
  usage: [completion_time/number, completion_tokens/number, completion_tokens_per_sec/number, prompt_time/number,
    prompt_tokens/number, prompt_tokens_details/object, prompt_tokens_per_sec/number, total_time/number, total_tokens/number]
  usage.prompt_tokens_details: [cached_tokens/number]
POST /v1/completions (invalid value):
  HTTP: [400 application/json]
  error: [code=invalid_value, message/text, param=top_p, type=invalid_request_error]
  top level: [detail/text, error/object]
POST /v1/completions (long prompt):
  HTTP: [400 application/json]
  error: [code=context_length_exceeded, message/text, param=prompt, type=invalid_request_error]
  top level: [detail/text, error/object]
POST /v1/completions (missing field):
  HTTP: [400 application/json]
  error: [code=missing_required_parameter, message/text, param=prompt, type=invalid_request_error]
  top level: [detail/text, error/object]
POST /v1/completions (over a limit):
  HTTP: [400 application/json]
  error: [code=limit_exceeded, message/text, param=n, type=invalid_request_error]
  top level: [detail/text, error/object]
POST /v1/completions (stop string):
  HTTP: [400 application/json]
  error: [code=unsupported_parameter, message/text, param=reasoning_budget_tokens, type=invalid_request_error]
  top level: [detail/text, error/object]
POST /v1/completions (streamed):
  HTTP: [200 text/event-stream, 'data: [DONE]']
  choices: [eos_reason=max_new_tokens, finish_reason/null, finish_reason=length, index/number, logprobs/object,
    stop_str/null, text/text]
  choices.logprobs: [text_offset/list, token_logprobs/list, tokens/list, top_logprobs/list]
  top level: [choices/list, created/number, id/text, model/text, object=text_completion, usage/null, usage/object]
  usage: [completion_time/number, completion_tokens/number, completion_tokens_per_sec/number, prompt_time/number,
    prompt_tokens/number, prompt_tokens_details/object, prompt_tokens_per_sec/number, total_time/number, total_tokens/number]
  usage.prompt_tokens_details: [cached_tokens/number]
POST /v1/completions (unknown model):
  HTTP: [404 application/json]
  error: [code=model_not_found, message/text, param=model, type=invalid_request_error]
  top level: [detail/text, error/object]
POST /v1/completions (unsupported field):
  HTTP: [400 application/json]
  error: [code=unsupported_parameter, message/text, param=mirostat_mode, type=invalid_request_error]
  top level: [detail/text, error/object]
POST /v1/embeddings:
  HTTP: [200 application/json]
  data: [embedding/list, index/number, object=embedding, truncated/bool]
  top level: [data/list, model/text, object=list, usage/object]
  usage: [prompt_tokens/number, total_tokens/number]
POST /v1/embeddings (pooled):
  HTTP: [200 application/json]
  data: [embedding/text, index/number, object=embedding]
  top level: [data/list, model/text, object=list, usage/object]
  usage: [prompt_tokens/number, total_tokens/number]
POST /v1/model/plan:
  HTTP: [200 application/json]
  devices: [budget_bytes/number, free_bytes/number, index/number, kind=cpu, name/text, planned_bytes/number, total_bytes/number,
    uuid/null, virtual/bool]
  embedding: [device/null, id/text, planned_bytes/number, weights_bytes/number]
  models: [adapter_bytes/number, adapters/list, cache_mode=FP16, chunk_size/number, draft/object, draft_tokens/number,
    dtype=float32, id/text, max_batch_size/number, max_seq_len/number, notes/list, quantization/null, reason/text,
    replicas/list, strategy=tensor]
  models.adapters: [active/bool, name/text, rank/number, scaling/number]
  models.draft: [cache_bytes_per_token/number, cache_mode=FP16, devices/list, quantization/null, weights_bytes/number]
  models.replicas: [cache_tokens/number, pipeline_parallel_size/number, shards/list, tensor_parallel_size/number]
  models.replicas.shards: [cache_bytes/number, device/number, heads/list, kv_heads/list, layers/list, mlp_channels/list,
    overhead_bytes/number, vocabulary/list, weights_bytes/number]
  top level: [devices/list, embedding/object, fits/bool, models/list, problems/list, warnings/list]
POST /v1/token/decode:
  HTTP: [200 application/json]
  top level: [text/text]
POST /v1/token/encode:
  HTTP: [200 application/json]
  top level: [length/number, tokens/list]
PUT /api/v1/config/soft_prompt:
  HTTP: [200 application/json]
