checkout:
  executables: [.ci/run, serve, test]
  scripts: [scripts/acceptance.py, scripts/time_api.py, scripts/time_cpu.py, scripts/time_matrices.py, scripts/write_key_tables.py]
docker-compose.cpu.yml:
  variables: [CONFIG_DIR, HF_TOKEN, HOST_ADDRESS, HOST_PORT, TORCH_BUILD, USER_ID]
docker-compose.yml:
  variables: [TORCH_BUILD]
gpuloom bench:
  flags: [--api-key, --config, --help, --json, --model, --runs, --timeout, --url, --workload]
  variables: [GPULOOM_API_KEY]
gpuloom chat:
  flags: [--api-key, --config, --help, --max-tokens, --model, --system, --url]
  variables: [GPULOOM_API_KEY]
gpuloom check:
  flags: [--config, --help, --json]
gpuloom doctor:
  flags: [--config, --help, --json, --timeout]
gpuloom download:
  flags: [--config, --exclude, --folder-name, --help, --include, --repo-type, --revision, --token]
gpuloom plan:
  flags: [--config, --gpus, --help, --json]
gpuloom serve:
  flags: [--config, --help, --host, --model, --port]
  variables: [GPULOOM_LOG_LEVEL, GPULOOM_MAX_YAML_DEPTH, GPULOOM_MAX_YAML_EXPANSION_KIB, TABBY_LOG_LEVEL]
gpuloom status:
  flags: [--admin-key, --api-key, --config, --help, --json, --url, --watch]
  variables: [GPULOOM_API_KEY]
scripts/benchmark.py:
  flags: [--dtype, --layers, --out, --runs, --set, --verdicts, --workload]
scripts/install.py:
  flags: [--dev, --embeddings, --torch-only, --venv]
scripts/random_model.py:
  flags: [--dtype, --layers, --quantized, --seed]
scripts/soak.py:
  flags: [--requests]
