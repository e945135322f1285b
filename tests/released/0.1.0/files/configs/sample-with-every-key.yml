network:
  host: 127.0.0.1
  port: 5000
  disable_auth: false
  allowed_origins: ["http://localhost:8000"]
  api_tokens_file: api_tokens.yml
  sse_ping_interval: 15
  api_servers: [oai]
  send_tracebacks: false
logging:
  log_prompt: false
  log_generation_params: false
  log_requests: false
  log_chat_completion_requests: false
model:
  model_dir: models
  model_name: HuggingFaceTB/SmolLM2-360M-Instruct
  id: assistant
  aliases: [gpt-3.5-turbo]
  gpus: [0, 1]
  gpu_split: [20, 22.5]
  autosplit_reserve: [1024, 96]
  gpu_memory_utilization: 0.9
  gpu_strategy: auto
  tensor_parallel_size: 2
  pipeline_parallel_size: 1
  replicas: 1
  optimize_for: throughput
  dtype: auto
  quantization: none
  cache_mode: FP16
  max_seq_len: 8192
  cache_size: 65536
  max_batch_size: 128
  chunk_size: 2048
  rope_scaling: {rope_type: yarn, factor: 4}
  rope_scale: 2
  rope_alpha: 2.5
  override_base_seq_len: 4096
  num_experts_per_token: 2
  prompt_template: chatml
  template_vars_default: {enable_thinking: false}
  template_vars_force: {reasoning_effort: low}
  tool_format: hermes
  reasoning: false
  reasoning_start_token: <think>
  reasoning_end_token: </think>
  start_in_reasoning: auto
  tool_calls_in_reasoning: true
  reasoning_budget_tokens: 1024
  reasoning_budget_message: "Time to answer."
  use_cfg: false
  load: startup
  idle_unload_s: 600
  inline_model_loading: false
  use_dummy_models: false
  dummy_model_names: [gpt-3.5-turbo]
  use_as_default: [draft_model_name]
draft_model:
  draft_mode: model
  draft_model_dir: models
  draft_model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  draft_rope_scale: 2
  draft_rope_alpha: 2.5
  draft_cache_mode: FP16
  draft_num_tokens: 4
  dynamic_draft: false
  ngram_match_min: 2
lora:
  lora_dir: loras
  loras: [{name: pirate, scaling: 0.8}, {name: sql, active: false}]
embeddings:
  embedding_model_dir: models
  embedding_model_name: sentence-transformers/all-MiniLM-L6-v2
  embeddings_device: cpu
hardware:
  virtual_gpus: [{device: cpu, memory_gib: 1}, {device: cpu, memory_gib: 1}]
  load_timeout_s: 300
  step_timeout_s: 60
  link_route: auto
sampling:
  override_preset: safe_defaults
limits:
  max_body_mib: 32
  max_json_depth: 64
  max_json_values: 1048576
  max_schema_depth: 32
  max_messages: 8192
  max_choices: 128
  max_sequences: 2048
  max_request_tokens: 2097152
  max_tokens: 16777216
  max_top_logprobs: 20
  max_stops: 256
  max_stop_characters: 1024
  max_biased_tokens: 4096
  receive_timeout_s: 120
  send_timeout_s: 60
  max_queued_requests: 2048
  max_wait_s: 600
  drain_timeout_s: 300
  shutdown_timeout_s: 25
developer:
  disable_request_streaming: false
  realtime_process_priority: false
models:
  - {id: small, model_name: HuggingFaceTB/SmolLM2-135M-Instruct, max_seq_len: 2048}
