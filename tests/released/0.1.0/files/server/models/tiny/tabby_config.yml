model:
  max_seq_len: 2048
  max_batch_size: 8
  chunk_size: 256
draft_model:
  draft_num_tokens: 3
