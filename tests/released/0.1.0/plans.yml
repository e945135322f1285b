gpuloom plan --gpus:
  cards: [A10, A100, A100-40GB, A100-80GB, A100-PCIe-40GB, A100-PCIe-80GB, A10G, A30, A40, B200, H100, H100-NVL,
    H100-PCIe, H200, L4, L40, L40S, RTX 2080 Ti, RTX 3060, RTX 3070, RTX 3080, RTX 3080 Ti, RTX 3090, RTX 3090 Ti,
    RTX 4060, RTX 4060 Ti 16GB, RTX 4070, RTX 4070 Ti Super, RTX 4080, RTX 4090, RTX 5060 Ti 16GB, RTX 5070 Ti,
    RTX 5080, RTX 5090, RTX 6000 Ada, RTX A4000, RTX A5000, RTX A6000, RTX PRO 6000, T4, V100-16GB, V100-32GB]
gpuloom plan --json:
  devices: [budget_bytes/number, free_bytes/number, index/number, kind=cuda, name/text, planned_bytes/number, total_bytes/number,
    uuid/null, virtual/bool]
  further_turns: [devices/list, embedding/null, fits/bool, models/list, problems/list]
  further_turns.devices: [budget_bytes/number, free_bytes/number, index/number, kind=cuda, name/text, planned_bytes/number,
    total_bytes/number, uuid/null, virtual/bool]
  further_turns.models: [adapter_bytes/number, adapters/list, cache_mode=FP16, chunk_size/number, draft/null, draft_tokens/number,
    dtype=float16, id/text, max_batch_size/number, max_seq_len/number, notes/list, quantization/null, reason/text,
    replicas/list, strategy=compact]
  further_turns.models.replicas: [cache_tokens/number, pipeline_parallel_size/number, shards/list, tensor_parallel_size/number]
  further_turns.models.replicas.shards: [cache_bytes/number, device/number, heads/list, kv_heads/list, layers/list,
    mlp_channels/list, overhead_bytes/number, vocabulary/list, weights_bytes/number]
  models: [adapter_bytes/number, adapters/list, cache_mode=FP16, chunk_size/number, draft/null, draft_tokens/number,
    dtype=float16, id/text, max_batch_size/number, max_seq_len/number, notes/list, quantization/null, reason/text,
    replicas/list, strategy=layers, strategy=replicas, strategy=single, strategy=tensor]
  models.replicas: [cache_tokens/number, pipeline_parallel_size/number, shards/list, tensor_parallel_size/number]
  models.replicas.shards: [cache_bytes/number, device/number, heads/list, kv_heads/list, layers/list, mlp_channels/list,
    overhead_bytes/number, vocabulary/list, weights_bytes/number]
  top level: [devices/list, embedding/null, fits/bool, further_turns/list, models/list, problems/list]
