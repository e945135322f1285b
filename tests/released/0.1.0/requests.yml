GET /props:
  query: [model_name]
GET /v1/lora:
  query: [model_name]
GET /v1/lora/list:
  query: [model_name]
GET /v1/loras:
  query: [model_name]
GET /v1/model:
  query: [model_name]
GET /v1/models/{name}:
  path: [name]
GET /v1/template/list:
  query: [model_name]
GET /v1/templates:
  query: [model_name]
POST /api/extra/abort:
  body: [genkey]
POST /api/extra/generate/check:
  body: [genkey]
POST /api/extra/generate/stream:
  body: [dynatemp_range, genkey, grammar, max_length, memory, prompt, sampler_seed, temperature, use_default_badwordsids]
POST /api/extra/tokencount:
  body: [model_name, prompt]
POST /api/v1/generate:
  body: [dynatemp_range, genkey, grammar, max_length, memory, prompt, sampler_seed, temperature, use_default_badwordsids]
POST /v1/chat/completions:
  body: [add_generation_prompt, allowed_tokens, ban_eos_token, banned_strings, banned_tokens, cfg_scale, continue_final_message,
    dry_allowed_length, dry_base, dry_multiplier, dry_range, dry_sequence_breakers, enable_thinking, frequency_penalty,
    function_call, function_call=auto, function_call=none, functions, grammar_string, ignore_eos, json_schema, logit_bias,
    logprobs, lora, lora=False, max_temp, max_tokens, messages, min_p, min_temp, min_tokens, model, n, negative_prompt,
    parallel_tool_calls, penalty_range, presence_penalty, reasoning, reasoning_budget_message, reasoning_budget_tokens,
    reasoning_effort, regex_pattern, repetition_decay, repetition_penalty, response_format, response_prefix, seed,
    skip_special_tokens, smoothing_factor, stop, stream, stream_options, temp_exponent, temperature, temperature_last,
    template_vars, tfs, tool_choice, tool_choice=auto, tool_choice=none, tool_choice=required, tools, top_a, top_k,
    top_logprobs, top_p, typical, verbosity, xtc_probability, xtc_threshold]
  function_call: [name]
  functions: [description, name, parameters, strict]
  messages: [content, function_call, name, reasoning_content, role, role=assistant, role=developer, role=function,
    role=system, role=tool, role=user, tool_call_id, tool_calls]
  messages.content: [text, type, type=text]
  messages.function_call: [arguments, name]
  messages.tool_calls: [function, id, type, type=function]
  messages.tool_calls.function: [arguments, name]
  other spellings: [chat_template_kwargs, reasoning_budget, thinking_budget, thinking_token_budget]
  reasoning: [effort, enabled, max_tokens]
  response_format: [json_schema, type, type=json, type=json_object, type=json_schema, type=text]
  stream_options: [include_usage]
  tool_choice: [allowed_tools, function, type, type=allowed_tools, type=auto, type=function, type=none, type=required]
  tool_choice.allowed_tools: [mode, mode=auto, mode=required, tools]
  tool_choice.allowed_tools.tools: [function, type, type=function]
  tool_choice.allowed_tools.tools.function: [name]
  tool_choice.function: [name]
  tools: [function, type, type=function]
  tools.function: [description, name, parameters, strict]
POST /v1/completions:
  body: [add_bos_token, allowed_tokens, ban_eos_token, banned_strings, banned_tokens, cfg_scale, dry_allowed_length,
    dry_base, dry_multiplier, dry_range, dry_sequence_breakers, echo, frequency_penalty, grammar_string, ignore_eos,
    json_schema, logit_bias, logprobs, lora, lora=False, max_temp, max_tokens, min_p, min_temp, min_tokens, model,
    n, negative_prompt, penalty_range, presence_penalty, prompt, regex_pattern, repetition_decay, repetition_penalty,
    response_format, seed, skip_special_tokens, smoothing_factor, stop, stream, stream_options, temp_exponent, temperature,
    temperature_last, tfs, top_a, top_k, top_logprobs, top_p, typical, xtc_probability, xtc_threshold]
  other spellings: [allowed_token_ids, custom_token_bans, dry_penalty_last_n, dynatemp_exponent, dynatemp_high,
    dynatemp_low, guidance_scale, max_completion_tokens, max_length, min_length, rep_pen, rep_pen_range, repetition_penalty_range,
    repetition_range, stop_sequence, typical_p]
  response_format: [json_schema, type, type=json, type=json_object, type=json_schema, type=text]
  stream_options: [include_usage]
POST /v1/download:
  body: [chunk_limit, exclude, folder_name, include, repo_id, repo_type, repo_type=lora, repo_type=model, revision,
    timeout, token]
POST /v1/embeddings:
  body: [dimensions, encoding_format, encoding_format=base64, encoding_format=float, input, model]
POST /v1/lora/load:
  body: [loras, model_name, skip_queue]
  loras: [active, name, scaling]
POST /v1/lora/unload:
  body: [model_name, skip_queue]
POST /v1/model/embedding/load:
  body: [embedding_model_name, embeddings_device, embeddings_device=, embeddings_device=auto, embeddings_device=cpu,
    embeddings_device=cuda]
POST /v1/model/load:
  body: [keep_others, model_name, skip_queue]
POST /v1/model/plan:
  body: [keep_others, model_name, skip_queue]
POST /v1/model/unload:
  body: [model_name, skip_queue]
POST /v1/sampling/override/switch:
  body: [overrides, preset]
POST /v1/template/switch:
  body: [model_name, prompt_template_name]
POST /v1/template/unload:
  body: [model_name]
POST /v1/token/decode:
  body: [decode_special_tokens, model_name, tokens]
POST /v1/token/encode:
  body: [add_bos_token, encode_special_tokens, model_name, template_vars, text]
  other spellings: [chat_template_kwargs, model]
  text: [content, function_call, name, reasoning_content, role, role=assistant, role=developer, role=function, role=system,
    role=tool, role=user, tool_call_id, tool_calls]
  text.content: [text, type, type=text]
  text.function_call: [arguments, name]
  text.tool_calls: [function, id, type, type=function]
  text.tool_calls.function: [arguments, name]
PUT /api/v1/config/soft_prompt:
  body: [value, value=]
routes:
  GET: [/.well-known/serviceinfo, /api/extra/true_max_context_length, /api/extra/version, /api/v1/config/max_context_length,
    /api/v1/config/max_length, /api/v1/config/soft_prompt, /api/v1/config/soft_prompts_list, /api/v1/info/version,
    /api/v1/model, /health, /metrics, /props, /ready, /v1/auth/permission, /v1/lora, /v1/lora/list, /v1/loras, /v1/model,
    /v1/model/draft/list, /v1/model/embedding, /v1/model/embedding/list, /v1/model/list, /v1/models, '/v1/models/{name}',
    /v1/sampling/override/list, /v1/sampling/overrides, /v1/status, /v1/template/list, /v1/templates]
  POST: [/api/extra/abort, /api/extra/generate/check, /api/extra/generate/stream, /api/extra/tokencount, /api/v1/generate,
    /v1/chat/completions, /v1/completions, /v1/config/reload, /v1/download, /v1/embeddings, /v1/lora/load, /v1/lora/unload,
    /v1/model/embedding/load, /v1/model/embedding/unload, /v1/model/load, /v1/model/plan, /v1/model/unload, /v1/sampling/override/switch,
    /v1/sampling/override/unload, /v1/template/switch, /v1/template/unload, /v1/token/decode, /v1/token/encode]
  PUT: [/api/v1/config/soft_prompt]
