top_k:
  override: 20
