defaults:
  developer: [disable_request_streaming=false, realtime_process_priority=false]
  draft_model: [draft_cache_mode=FP16, draft_mode=model, draft_model_dir=./models, draft_model_name=null, draft_num_tokens=4,
    draft_rope_alpha=null, draft_rope_scale=null, dynamic_draft=false, ngram_match_min=2]
  embeddings: [embedding_model_dir=./models, embedding_model_name=null, embeddings_device=cpu]
  hardware: [link_route=auto, load_timeout_s=300.0, step_timeout_s=60.0, 'virtual_gpus=[]']
  limits: [drain_timeout_s=300.0, max_biased_tokens=4096, max_body_mib=32.0, max_choices=128, max_json_depth=64,
    max_json_values=1048576, max_messages=8192, max_queued_requests=2048, max_request_tokens=2097152, max_schema_depth=32,
    max_sequences=2048, max_stop_characters=1024, max_stops=256, max_tokens=16777216, max_top_logprobs=20, max_wait_s=600.0,
    receive_timeout_s=120.0, send_timeout_s=60.0, shutdown_timeout_s=25.0]
  logging: [log_chat_completion_requests=false, log_generation_params=false, log_prompt=false, log_requests=false]
  lora: [lora_dir=./loras, 'loras=[]']
  model: ['aliases=[]', 'autosplit_reserve=[]', cache_mode=FP16, cache_size=null, chunk_size=2048, dtype=auto, 'dummy_model_names=["gpt-3.5-turbo"]',
    gpu_memory_utilization=null, 'gpu_split=[]', gpu_strategy=auto, gpus=null, id=null, idle_unload_s=null, inline_model_loading=false,
    load=startup, max_batch_size=128, max_seq_len=null, model_dir=./models, model_name=null, num_experts_per_token=null,
    optimize_for=throughput, override_base_seq_len=null, pipeline_parallel_size=null, prompt_template=null, quantization=none,
    reasoning=false, reasoning_budget_message=, reasoning_budget_tokens=null, reasoning_end_token=</think>, reasoning_start_token=<think>,
    replicas=null, rope_alpha=null, rope_scale=null, 'rope_scaling={}', start_in_reasoning=auto, 'template_vars_default={}',
    'template_vars_force={}', tensor_parallel_size=null, tool_calls_in_reasoning=true, tool_format=null, 'use_as_default=[]',
    use_cfg=false, use_dummy_models=false]
  network: ['allowed_origins=[]', 'api_servers=["oai"]', api_tokens_file=./api_tokens.yml, disable_auth=false, host=127.0.0.1,
    port=5000, send_tracebacks=false, sse_ping_interval=15.0]
  sampling: [override_preset=null]
