model_dir: "D:/models"
model_name: airoboros-7b
max_seq_len: 4096
gpu_split: "auto"
rope_scale: 1.0
rope_alpha: 1.0
no_flash_attention: False
low_mem: False
draft:
  draft_model_name: small
