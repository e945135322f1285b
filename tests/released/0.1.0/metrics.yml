gpuloom_accepted_tokens:
  labels: [model]
  series: [gpuloom_accepted_tokens_total]
  type: [counter]
gpuloom_bottleneck:
  labels: [cause=cache_full, cause=hardware_limit, cause=host, cause=link, cause=max_batch_size, cause=prefill,
    cause=throttled, cause=too_few_requests, cause=uneven_stage, model]
  series: [gpuloom_bottleneck]
  type: [gauge]
gpuloom_cache_capacity_tokens:
  labels: [model]
  series: [gpuloom_cache_capacity_tokens]
  type: [gauge]
gpuloom_cache_used_tokens:
  labels: [model]
  series: [gpuloom_cache_used_tokens]
  type: [gauge]
gpuloom_cached_tokens:
  labels: [model]
  series: [gpuloom_cached_tokens_total]
  type: [counter]
gpuloom_device_memory_budget_bytes:
  labels: [device]
  series: [gpuloom_device_memory_budget_bytes]
  type: [gauge]
gpuloom_device_memory_capacity_bytes:
  labels: [device]
  series: [gpuloom_device_memory_capacity_bytes]
  type: [gauge]
gpuloom_device_memory_planned_bytes:
  labels: [device]
  series: [gpuloom_device_memory_planned_bytes]
  type: [gauge]
gpuloom_device_memory_used_bytes:
  labels: [device]
  series: [gpuloom_device_memory_used_bytes]
  type: [gauge]
gpuloom_device_utilization_ratio:
  type: [gauge]
gpuloom_drafted_tokens:
  labels: [model]
  series: [gpuloom_drafted_tokens_total]
  type: [counter]
gpuloom_generated_tokens:
  labels: [model]
  series: [gpuloom_generated_tokens_total]
  type: [counter]
gpuloom_inter_token_seconds:
  labels: [le, model]
  series: [gpuloom_inter_token_seconds_bucket, gpuloom_inter_token_seconds_count, gpuloom_inter_token_seconds_sum]
  type: [histogram]
gpuloom_loads:
  labels: [model, outcome=cancelled, outcome=failed, outcome=succeeded]
  series: [gpuloom_loads_total]
  type: [counter]
gpuloom_model_state:
  labels: [model, state=draining, state=failed, state=loading, state=ready, state=unloaded]
  series: [gpuloom_model_state]
  type: [gauge]
gpuloom_preemptions:
  labels: [model]
  series: [gpuloom_preemptions_total]
  type: [counter]
gpuloom_prompt_tokens:
  labels: [model]
  series: [gpuloom_prompt_tokens_total]
  type: [counter]
gpuloom_requests_running:
  labels: [model]
  series: [gpuloom_requests_running]
  type: [gauge]
gpuloom_requests_waiting:
  labels: [model]
  series: [gpuloom_requests_waiting]
  type: [gauge]
gpuloom_restarts:
  labels: [model]
  series: [gpuloom_restarts_total]
  type: [counter]
gpuloom_time_to_first_token_seconds:
  labels: [le, model]
  series: [gpuloom_time_to_first_token_seconds_bucket, gpuloom_time_to_first_token_seconds_count, gpuloom_time_to_first_token_seconds_sum]
  type: [histogram]
