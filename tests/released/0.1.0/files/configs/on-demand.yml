model:
  load: on_demand
  max_seq_len: 4096
models:
  - &first {id: first, model_name: Llama-2-7b-chat-hf, gpu_strategy: layers}
  - {<<: *first, id: second, gpu_strategy: compact}
