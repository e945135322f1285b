network:
  disable_fetch_requests: false
  reasoning_parser: true
  reasoning_start_token: "[THINK]"
model:
  model_name: Qwen3-8B
  backend:
  use_as_default: [max_seq_len, cache_mode]
  max_seq_len: -1
  cache_size: 32768
  cache_mode: 8,4
  tensor_parallel: true
  tensor_parallel_backend: native
  gpu_split_auto: true
  gpu_split: []
  output_chunking: true
  vision: false
  force_enable_thinking: true
  tool_format: qwen3_5
draft_model:
  draft_model_name: Qwen3-0.6B
  draft_gpu_split: []
lora:
  loras:
  - name:
    scaling: 1.0
memory:
  sysmem_recurrent_cache: 4096
  cuda_malloc_async: True
