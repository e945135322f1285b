temperature:
  override: 0.7
  force: false
top_k: {override: 40, force: true}
min_p: {override: 1e-5}
stop: {override: ["###"], additive: true}
mirostat_mode: {override: 0}
