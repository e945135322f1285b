# Running pods reload this config. Run `gpuloom check` on it first: a new pod cannot start if it is invalid.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuloom-config
  labels:
    app.kubernetes.io/name: gpuloom
data:
  config.yml: |
    model:
      model_dir: /models
      # A folder in /models, or a Hugging Face id that each new pod downloads.
      model_name: HuggingFaceTB/SmolLM2-360M-Instruct
      max_seq_len: 4096
    limits:
      # Running requests get the same time to finish for a model swap and for a pod shutdown.
      # terminationGracePeriodSeconds in deployment.yaml must cover shutdown_timeout_s.
      drain_timeout_s: 300
      shutdown_timeout_s: 300
