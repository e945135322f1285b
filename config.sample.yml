# Copy this file to config.yml, and validate it with `gpuloom check`. See docs/configuration.md.
# A commented-out key shows its default, or an example if it has none.
# Relative paths start at this file's folder.

network:
  # The address to listen on. `0.0.0.0` accepts other machines.
  # host: 127.0.0.1

  # The port to listen on.
  # port: 5000

  # Turn off API keys. Anyone who can reach the port is then an admin.
  # disable_auth: false

  # With `disable_auth`, the CORS origins that may call the API, such as `http://localhost:8000`.
  # `*` makes every web page an admin.
  # allowed_origins: ["http://localhost:8000"]

  # The file of API and admin keys. It is created if it is missing.
  # api_tokens_file: api_tokens.yml

  # Seconds between keep-alive comments in an idle stream. 0 sends none.
  # sse_ping_interval: 15

  # Add `kobold` for KoboldAI's routes. OpenAI's are always served.
  # api_servers: [oai]

  # Include the traceback of an internal error in the response, as `error.trace`.
  # send_tracebacks: false

  # Let API keys reuse each other's cached prefixes. One key can then tell what another has sent.
  # share_prefix_cache: false

  # Download images that a request names by an http or https URL. `data:` URLs always work.
  # fetch_image_urls: false

  # Private addresses or ranges, such as `10.1.0.0/16`, that images may be downloaded from.
  # allowed_image_networks: [10.1.0.0/16]

logging:
  # Log each prompt.
  # log_prompt: false

  # Log each request's sampling parameters.
  # log_generation_params: false

  # Log each HTTP request, with its key's name, model and tokens.
  # log_requests: false

  # Log the raw body of each chat request, even if it is rejected.
  # log_chat_completion_requests: false

model:
  # The folder that holds model folders.
  # model_dir: models

  # A folder or GGUF file in `model_dir`, an absolute path, or a Hugging Face id to download.
  # `REPO:Q4_K_M` is one GGUF quantization.
  model_name: HuggingFaceTB/SmolLM2-360M-Instruct

  # The name that clients use. Unset: the last part of `model_name`.
  # id: assistant

  # Other names that clients may use.
  # aliases: [gpt-3.5-turbo]

  # The devices that the model may use, by number or UUID. Unset: all.
  # gpus: [0, 1]

  # A limit in GiB for each visible device, covering weights, KV cache and overhead. 0 or a missing
  # entry excludes the device.
  # gpu_split: [20, 22.5]

  # MiB to leave free on each visible device. A negative entry excludes the device.
  # autosplit_reserve: [1024, 96]

  # The fraction of each device's memory that the model may use, such as 0.9.
  # gpu_memory_utilization: 0.9

  # How to use several devices: `auto`, `replicas` (data parallel), `tensor` (tensor parallel),
  # `layers` (pipeline parallel) or `compact` (fewest devices).
  # gpu_strategy: auto

  # Devices that each layer is split across. Unset: the planner chooses.
  # tensor_parallel_size: 2

  # Pipeline stages in each replica. Unset: the planner chooses.
  # pipeline_parallel_size: 1

  # Data-parallel copies of the model. Unset: the planner chooses.
  # replicas: 1

  # The goal of `gpu_strategy: auto`: `throughput` or `latency`.
  # optimize_for: throughput

  # If the model does not fit its devices, keep experts and look-up tables in host memory.
  # expert_offload: false

  # Keep the experts of this many layers in host memory, from the first.
  # cpu_moe_offload_layers: 0

  # The dtype of weights and KV cache: `auto`, `bfloat16`, `float16` or `float32`.
  # dtype: auto

  # Quantize the layers' weights while loading: `fp8`, `int8` or `int4`.
  # quantization: none

  # Quantize the inputs of FP8 weights too, and multiply in FP8. `false` keeps them in `dtype`.
  # Unset: on if the GPU has FP8 arithmetic.
  # fp8_activations: false

  # The KV cache's format: `FP16` (unquantized, in `dtype`), `FP8`, `Q8` or `Q4`. `Q6` and key and
  # value bits such as `8,4` round up.
  # cache_mode: FP16

  # The context length, prompt plus output. Unset: the model's own, lowered to fit.
  # max_seq_len: 8192

  # KV cache tokens per replica, shared by its requests. Unset: the planner chooses.
  # cache_size: 65536

  # Sequences that one replica runs at once. The rest wait. Unset: 128, lowered to fit for a model
  # with recurrent layers.
  # max_batch_size: 128

  # Tokens per step in chunked prefill. Unset: 2048, or twice that for a model with experts on GPUs
  # that have 64 GiB each and room to spare.
  # chunk_size: 2048

  # Load the model's image encoder, so that it reads images.
  # vision: false

  # The most tokens that one image may take. A larger image is scaled down. Unset: 4096, lowered to
  # fit.
  # max_image_tokens: 4096

  # Replaces the `rope_scaling` of the model's config.json, with the same keys.
  # rope_scaling: {rope_type: yarn, factor: 4}

  # Linear RoPE scaling, in place of the model's own linear factor. 1 is unset.
  # rope_scale: 2

  # NTK scaling of RoPE. Unset: as much as `max_seq_len` needs.
  # rope_alpha: 2.5

  # The model's own context length, where its config.json has it wrong.
  # override_base_seq_len: 4096

  # Experts that each token is routed to. Unset: as the model was trained.
  # num_experts_per_token: 2

  # A chat template by name, from `templates/` beside the config. Unset: the model's own.
  # prompt_template: chatml

  # Variables for the chat template. A request may replace them.
  # template_vars_default: {enable_thinking: false}

  # Variables for the chat template that replace the request's.
  # template_vars_force: {reasoning_effort: low}

  # Read text such as `<|im_end|>` in chat messages as the control token. Off: it stays text.
  # parse_control_tokens: false

  # The model's tool call format, such as `hermes`, `qwen3_coder`, `glm4_5` or `generic`.
  # Unset: detected from its chat template.
  # tool_format: hermes

  # Move reasoning into `reasoning_content`. Unset: on for the families that reason.
  # reasoning: false

  # The text that opens reasoning. Unset: that of the model's family, or `<think>`.
  # reasoning_start_token: <think>

  # The text that closes reasoning. Unset: that of the model's family, or `</think>`.
  # reasoning_end_token: </think>

  # Whether a reply begins inside reasoning: `auto`, `always` or `never`.
  # start_in_reasoning: auto

  # Parse tool calls in reasoning too.
  # tool_calls_in_reasoning: true

  # Tokens after which reasoning is closed. Unset or negative: no limit.
  # reasoning_budget_tokens: 1024

  # Text that is appended to reasoning when its budget runs out.
  # reasoning_budget_message: "Time to answer."

  # Plan KV cache for classifier-free guidance, which runs two sequences.
  # use_cfg: false

  # Where an embedding model or reranker runs: `cpu`, `cuda`, or `auto` for a GPU if there is one.
  # encoder_device: auto

  # When to load: at `startup`, or `on_demand` at its first request.
  # load: startup

  # Idle seconds after which the model is unloaded until its next request. Unset: never.
  # idle_unload_s: 600

  # A request with the admin key loads the folder that its `model` names.
  # inline_model_loading: false

  # List `dummy_model_names` as models, for clients that require them.
  # use_dummy_models: false

  # Aliases for whichever model is loaded.
  # dummy_model_names: [gpt-3.5-turbo]

  # Name `draft_model_name` or `loras` to give them to every model that an admin loads. All other
  # keys are inherited anyway.
  # use_as_default: [draft_model_name]

draft_model:
  # Speculative decoding by a draft `model`, by the model's own `mtp` head, by `ngram` prompt
  # lookup, or `disabled`.
  # draft_mode: model

  # The folder that holds draft models.
  # draft_model_dir: models

  # A small model with the same vocabulary, named as in `model_name`. Unset: none.
  # draft_model_name: HuggingFaceTB/SmolLM2-135M-Instruct

  # The draft model's `rope_scale`.
  # draft_rope_scale: 2

  # The draft model's `rope_alpha`.
  # draft_rope_alpha: 2.5

  # The draft model's `cache_mode`.
  # draft_cache_mode: FP16

  # Draft tokens proposed per step, up to 32. Unset: 4, or 3 for `mtp`.
  # draft_num_tokens: 4

  # Draft fewer tokens when acceptance is low.
  # dynamic_draft: false

  # Tokens that must match earlier text, for `ngram`.
  # ngram_match_min: 2

lora:
  # The folder that holds LoRA adapters.
  # lora_dir: loras

  # PEFT LoRA adapters: each a folder's name, or a `name` with a `scaling` (1) and `active` (true),
  # which applies it to requests that name no adapter.
  # loras: [{name: pirate, scaling: 0.8}, {name: sql, active: false}]

memory:
  # MiB of host memory, for each model, that keep evicted KV cache blocks.
  # sysmem_kv_cache: 0

  # MiB of host memory, for each model, that keep evicted snapshots of recurrent states.
  # sysmem_recurrent_cache: 0

embeddings:
  # The folder that holds embedding models.
  # embedding_model_dir: models

  # A sentence-transformers model, named as in `model_name`. Unset: none.
  # embedding_model_name: sentence-transformers/all-MiniLM-L6-v2

  # Where it runs: `cpu`, `cuda`, or `auto` for a GPU if there is one.
  # embeddings_device: cpu

hardware:
  # Devices that replace the real ones, to try out a multi-GPU plan. Each has a `device` (`cpu` or
  # `cuda:N`) and a budget, `memory_gib`.
  # virtual_gpus: [{device: cpu, memory_gib: 1}, {device: cpu, memory_gib: 1}]

  # Seconds that a phase of loading may go without progress.
  # load_timeout_s: 300

  # Seconds that an engine step may go without progress.
  # step_timeout_s: 60

  # The first transport to try between GPUs: `auto`, `nccl-shared-memory`, `nccl-sockets` or `host`.
  # link_route: auto

sampling:
  # The name of a sampler preset in `sampler_overrides/` beside the config.
  # override_preset: safe_defaults

limits:
  # MiB in a request's body, and again in the images fetched for it.
  # max_body_mib: 32

  # Levels of nesting in a JSON body.
  # max_json_depth: 64

  # Keys and values in a body, token ids included.
  # max_json_values: 1048576

  # Levels of nesting in `response_format`, `json_schema`, `tools` or `functions`.
  # max_schema_depth: 32

  # Messages in a chat.
  # max_messages: 8192

  # Images in a chat, over all its messages.
  # max_images: 500

  # Millions of pixels in an image, before it is scaled to suit the model.
  # max_image_megapixels: 128

  # MiB for the downloads and pixels of all unanswered requests. Further ones get 429.
  # max_image_memory_mib: 4096

  # The largest `n`.
  # max_choices: 128

  # The largest `n` times the number of prompts.
  # max_sequences: 2048

  # Tokens of prompts, negative prompts, biases and stops, counted once for each choice.
  # max_request_tokens: 2097152

  # The largest `max_tokens`. An accepted value is still lowered to fit the context.
  # max_tokens: 16777216

  # Alternatives for each token in logprobs.
  # max_top_logprobs: 20

  # Logprobs that a request may return over all its choices, alternatives included.
  # max_request_logprobs: 4194304

  # Entries in `stop`, and in `dry_sequence_breakers`.
  # max_stops: 256

  # Characters in a stop string or DRY breaker.
  # max_stop_characters: 1024

  # Entries in each of `logit_bias`, `banned_tokens` and `allowed_tokens`.
  # max_biased_tokens: 4096

  # MiB of memory for the responses that `/v1/responses` stores, over all keys. 0 stores none.
  # max_stored_responses_mib: 256

  # Seconds that a client gets to send its headers, and again its body.
  # receive_timeout_s: 120

  # Seconds that a client may leave a reply unread before it is cut off.
  # send_timeout_s: 60

  # Seconds in which all the image URLs of a request must be downloaded.
  # image_fetch_timeout_s: 30

  # Requests that may queue for one model, beyond those running. Further ones get 429, unless their key has
  # less than an equal share of the queue.
  # max_queued_requests: 2048

  # Prompt tokens in one model's unfinished requests, at least 1,024 for each choice. Further requests get
  # 429, unless their key has less than an equal share.
  # max_queued_tokens: 67108864

  # Seconds that a request waits for its model to load, before a 503.
  # max_wait_s: 600

  # Seconds that running requests get to finish when their model is replaced.
  # drain_timeout_s: 300

  # Seconds that running requests get to finish after SIGTERM or Ctrl-C.
  # shutdown_timeout_s: 25

developer:
  # Never stream completions or chats, even with `stream: true`.
  # disable_request_streaming: false

  # Run the daemon and its workers at nice -10, which needs root or `CAP_SYS_NICE`.
  # realtime_process_priority: false

# More models. An entry takes the keys of `model:`, and may have its own `draft_model:` and `lora:`. It
# inherits the keys that it omits, except model_name, id, aliases, draft_model_name and loras.
# `model:` is itself served only if it has a model_name.
models:
  # - {id: small, model_name: HuggingFaceTB/SmolLM2-135M-Instruct, max_seq_len: 2048}
