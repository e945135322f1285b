network: {host: 0.0.0.0, port: 5001, disable_auth: False, api_servers: ["OAI", "Kobold"]}
logging: {prompt: True, generation_params: False, requests: True}
sampling:
  override_preset:
developer: {unsafe_launch: False, cuda_malloc_backend: True, uvloop: True}
embeddings: {embeddings_model_dir: encoders, embeddings_model_name: minilm}
model:
  model_name: 3.10
  gpu_split_auto: False
  gpu_split: [20.6, 24]
  autosplit_reserve: [96]
  cache_mode: Q6
  fasttensors: true
  draft: {draft_model_name: small, draft_rope_alpha: 2.5, draft_cache_mode: Q4}
  lora:
    lora_dir: adapters
    loras:
    - name: pirate
      scaling: 0.5
