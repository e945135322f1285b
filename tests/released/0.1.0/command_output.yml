gpuloom bench --json --runs 1 --workload single:
  top level: [model/text, url/text, workloads/list]
  workloads: [error/null, late_prompt_tokens/number, measure=decode, median/number, name/text, output_tokens/number,
    prefix_tokens/number, prompt_tokens/number, requests/number, runs/list, sampled/bool, unit=tokens/s]
  workloads.runs: [client_cpu_share/number, first_token_ms/number, value/number]
gpuloom doctor --json:
  findings: [check=config, check=keys, check=models, check=plan, check=port, details/object, level/text, remedy/null,
    text/text]
  top level: [findings/list, ok/bool]
gpuloom plan --json:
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
  top level: [devices/list, embedding/object, fits/bool, further_turns/list, models/list, problems/list]
gpuloom status --json:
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
