api_tokens.yml:
  '0123': [opens /v1/models in Authorization, opens /v1/models in x-api-key]
  1e5: [opens /v1/models in Authorization, opens /v1/models in x-api-key, opens /v1/status in Authorization, opens
      /v1/status in x-admin-key]
  key-of-bo: [opens /v1/models in Authorization, opens /v1/models in x-api-key]
presets:
  at start-up: [house]
  house: [min_p.override=1e-05, mirostat_mode.override=0, stop.additive=True, 'stop.override=[''###'']', temperature.force=False,
    temperature.override=0.7, top_k.force=True, top_k.override=40]
  pasted: [top_k.override=20]
  safe_defaults: [temperature.override=0.8, top_p.override=0.9]
  sample_preset: [max_tokens.override=150, min_p.override=0, repetition_penalty.override=1, temperature.override=1,
    top_k.override=0, top_p.override=1]
  windows-1252: [top_p.force=True, top_p.override=0.9, typical.force=True, typical.override=0.9]
  windows-utf-16: [top_p.force=True, top_p.override=0.9, typical.force=True, typical.override=0.9]
tabby_config.yml:
  values: [chunk_size=256, draft_tokens=3, max_batch_size=8, max_seq_len=2048]
templates:
  alpaca: ['"<|begin|>Be brief.\n\n### Instruction:\nHello\n\n"']
  chatml: ['"<|begin|><|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n"']
  house: ['"<|begin|>### System: \"Be brief.\"\n### User: \"Hello\"\n"']
  llama2: ['"<|begin|>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHello [/INST]"']
  vicuna: ['"<|begin|>Be brief. USER: Hello "']
