first-prompt-crashes.yml:
  differs from the defaults in: ['model.aliases=["gpt-3.5-turbo", "text-davinci-003", "text-embedding-ada-002"]',
    'model.gpu_split=[6.0, 6.0, 6.0, 6.0]', model.model_dir=./shapes, model.model_name=vicuna-7b-v1.5, model.optimize_for=latency,
    model.prompt_template=vicuna]
  number of differences: ['6']
idle-h100s.yml:
  differs from the defaults in: [model.dtype=bfloat16, model.gpu_memory_utilization=0.95, model.gpu_strategy=tensor,
    model.max_batch_size=1024, model.max_seq_len=32768, model.model_dir=./shapes, model.model_name=command-r-plus-08-2024]
  number of differences: ['7']
load-hangs.yml:
  differs from the defaults in: [model.gpu_memory_utilization=0.95, model.gpu_strategy=tensor, model.max_batch_size=256,
    model.model_dir=./shapes, model.model_name=Llama-2-13b-hf]
  number of differences: ['5']
on-demand.yml:
  differs from the defaults in: [model.load=on_demand, model.max_seq_len=4096, 'models[0].gpu_strategy=layers',
    'models[0].id=first', 'models[0].load=on_demand', 'models[0].max_seq_len=4096', 'models[0].model_name=Llama-2-7b-chat-hf',
    'models[1].gpu_strategy=compact', 'models[1].id=second', 'models[1].load=on_demand', 'models[1].max_seq_len=4096',
    'models[1].model_name=Llama-2-7b-chat-hf']
  number of differences: ['12']
one-card-busy.yml:
  differs from the defaults in: [logging.log_generation_params=true, model.model_dir=./shapes, model.model_name=Llama-2-7b-chat-hf,
    network.disable_auth=true, network.host=0.0.0.0, network.port=8000]
  number of differences: ['6']
pinned-models.yml:
  differs from the defaults in: [model.dtype=float16, model.gpu_memory_utilization=0.7, model.max_seq_len=8192,
    model.model_dir=./shapes, 'models[0].dtype=float16', 'models[0].gpu_memory_utilization=0.7', 'models[0].gpus=[0]',
    'models[0].id=first', 'models[0].max_seq_len=8192', 'models[0].model_dir=./shapes', 'models[0].model_name=Llama-3.2-3B',
    'models[1].dtype=float16', 'models[1].gpu_memory_utilization=0.7', 'models[1].gpus=[1]', 'models[1].id=second',
    'models[1].max_seq_len=8192', 'models[1].model_dir=./shapes', 'models[1].model_name=Llama-3.2-3B']
  number of differences: ['18']
sample-with-every-key.yml:
  differs from the defaults in: [draft_model.draft_model_name=HuggingFaceTB/SmolLM2-135M-Instruct, draft_model.draft_rope_alpha=2.5,
    draft_model.draft_rope_scale=2.0, embeddings.embedding_model_name=sentence-transformers/all-MiniLM-L6-v2, 'hardware.virtual_gpus=[{"device":
      "cpu", "memory_gib": 1.0}, {"device": "cpu", "memory_gib": 1.0}]', 'lora.loras=[{"name": "pirate", "scaling":
      0.8, "active": true}, {"name": "sql", "scaling": 1.0, "active": false}]', 'model.aliases=["gpt-3.5-turbo"]',
    'model.autosplit_reserve=[1024.0, 96.0]', model.cache_size=65536, model.gpu_memory_utilization=0.9, 'model.gpu_split=[20.0,
      22.5]', 'model.gpus=[0, 1]', model.id=assistant, model.idle_unload_s=600.0, model.max_seq_len=8192, model.model_name=HuggingFaceTB/SmolLM2-360M-Instruct,
    model.num_experts_per_token=2, model.override_base_seq_len=4096, model.pipeline_parallel_size=1, model.prompt_template=chatml,
    model.reasoning_budget_message=Time to answer., model.reasoning_budget_tokens=1024, model.replicas=1, model.rope_alpha=2.5,
    model.rope_scale=2.0, 'model.rope_scaling={"rope_type": "yarn", "factor": 4}', 'model.template_vars_default={"enable_thinking":
      false}', 'model.template_vars_force={"reasoning_effort": "low"}', model.tensor_parallel_size=2, model.tool_format=hermes,
    'model.use_as_default=["draft_model_name"]', 'models[0].autosplit_reserve=[1024.0, 96.0]', 'models[0].cache_size=65536',
    'models[0].draft_model.draft_rope_alpha=2.5', 'models[0].draft_model.draft_rope_scale=2.0', 'models[0].gpu_memory_utilization=0.9',
    'models[0].gpu_split=[20.0, 22.5]', 'models[0].gpus=[0, 1]', 'models[0].id=small', 'models[0].idle_unload_s=600.0',
    'models[0].max_seq_len=2048', 'models[0].model_name=HuggingFaceTB/SmolLM2-135M-Instruct', 'models[0].num_experts_per_token=2',
    'models[0].override_base_seq_len=4096', 'models[0].pipeline_parallel_size=1', 'models[0].prompt_template=chatml',
    'models[0].reasoning_budget_message=Time to answer.', 'models[0].reasoning_budget_tokens=1024', 'models[0].replicas=1',
    'models[0].rope_alpha=2.5', 'models[0].rope_scale=2.0', 'models[0].rope_scaling={"rope_type": "yarn", "factor":
      4}', 'models[0].template_vars_default={"enable_thinking": false}', 'models[0].template_vars_force={"reasoning_effort":
      "low"}', 'models[0].tensor_parallel_size=2', 'models[0].tool_format=hermes', 'network.allowed_origins=["http://localhost:8000"]',
    sampling.override_preset=safe_defaults]
  number of differences: ['58']
sample.yml:
  differs from the defaults in: [model.model_name=HuggingFaceTB/SmolLM2-360M-Instruct]
  number of differences: ['1']
tabbyapi-2023.yml:
  differs from the defaults in: [draft_model.draft_model_name=small, model.max_seq_len=4096, 'model.model_dir=./D:/models',
    model.model_name=airoboros-7b, model.rope_alpha=1.0]
  number of differences: ['5']
tabbyapi-2024.yml:
  differs from the defaults in: [draft_model.draft_cache_mode=Q4, draft_model.draft_model_name=small, draft_model.draft_rope_alpha=2.5,
    embeddings.embedding_model_dir=./encoders, embeddings.embedding_model_name=minilm, logging.log_prompt=true,
    logging.log_requests=true, lora.lora_dir=./adapters, 'lora.loras=[{"name": "pirate", "scaling": 0.5, "active":
      true}]', 'model.autosplit_reserve=[96.0]', model.cache_mode=Q6, 'model.gpu_split=[20.6, 24.0]', model.model_name=3.10,
    'network.api_servers=["oai", "kobold"]', network.host=0.0.0.0, network.port=5001]
  number of differences: ['16']
tabbyapi-2026.yml:
  differs from the defaults in: [draft_model.draft_model_name=Qwen3-0.6B, 'model.cache_mode=8,4', model.cache_size=32768,
    model.gpu_strategy=tensor, model.model_name=Qwen3-8B, model.reasoning=true, 'model.reasoning_start_token=[THINK]',
    'model.template_vars_force={"enable_thinking": true}', model.tool_format=qwen3_coder, 'model.use_as_default=["max_seq_len",
      "cache_mode"]']
  number of differences: ['10']
windows-1252-comment.yml:
  differs from the defaults in: [model.max_seq_len=8192, model.model_name=cafe, 'model.template_vars_default={"enable_thinking":
      false, "size": 1e-05, "date": "2024-07-26"}']
  number of differences: ['3']
windows-utf-16.yml:
  differs from the defaults in: [model.max_seq_len=8192, model.model_name=café, 'model.template_vars_default={"enable_thinking":
      false, "size": 1e-05, "date": "2024-07-26"}']
  number of differences: ['3']
windows-utf-8-bom.yml:
  differs from the defaults in: [model.max_seq_len=8192, model.model_name=café, 'model.template_vars_default={"enable_thinking":
      false, "size": 1e-05, "date": "2024-07-26"}']
  number of differences: ['3']
