network:
  api_servers: ["OAI", "Kobold"]
hardware:
  virtual_gpus: [{device: cpu, memory_gib: 2}, {device: cpu, memory_gib: 2}]
sampling:
  override_preset: house
embeddings:
  embedding_model_name: encoder
models:
  - model_name: tiny
    aliases: [other-name]
    tensor_parallel_size: 2
    cache_size: 4096
    reasoning: true
    draft_model: {draft_model_name: draft}
    lora: {loras: [{name: style, scaling: 0.5}]}
