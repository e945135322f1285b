"""Limits on what one request may cost, and on how long the server waits."""

from pydantic import Field

from loaders.settings.values import Count, Mebibytes, Seconds, Settings


class LimitSettings(Settings):
    max_body_mib: Mebibytes = Field(
        default=32.0, gt=0, description="MiB in a request's body, and again in the images fetched for it."
    )
    # Decoders and templates recurse, and Python allows about a thousand frames.
    max_json_depth: Count = Field(default=64, le=256, description="Levels of nesting in a JSON body.")
    max_json_values: Count = Field(
        default=2**20, description="Keys and values in a body, token ids included."
    )
    max_schema_depth: Count = Field(
        default=32,
        description="Levels of nesting in `response_format`, `json_schema`, `tools` or `functions`.",
    )
    max_messages: Count = Field(default=8192, description="Messages in a chat.")
    max_images: Count = Field(default=500, description="Images in a chat, over all its messages.")
    # Pillow opens nothing larger than 178 megapixels.
    max_image_megapixels: Count = Field(
        default=128,
        le=178,
        description="Millions of pixels in an image, before it is scaled to suit the model.",
    )
    max_image_memory_mib: Mebibytes = Field(
        default=4096.0,
        gt=0,
        description="MiB for the downloads and pixels of all unanswered requests. Further ones get 429.",
    )
    max_choices: Count = Field(default=128, description="The largest `n`.")
    max_sequences: Count = Field(default=2048, description="The largest `n` times the number of prompts.")
    max_request_tokens: Count = Field(
        default=2**21,
        description="Tokens of prompts, negative prompts, biases and stops, counted once for each choice.",
    )
    max_tokens: Count = Field(
        default=2**24,
        description="The largest `max_tokens`. An accepted value is still lowered to fit the context.",
    )
    max_top_logprobs: Count = Field(
        default=20, le=256, description="Alternatives for each token in logprobs."
    )
    max_request_logprobs: Count = Field(
        default=2**22,
        description="Logprobs that a request may return over all its choices, alternatives included.",
    )
    max_stops: Count = Field(default=256, description="Entries in `stop`, and in `dry_sequence_breakers`.")
    max_stop_characters: Count = Field(
        default=1024, description="Characters in a stop string or DRY breaker."
    )
    max_biased_tokens: Count = Field(
        default=4096, description="Entries in each of `logit_bias`, `banned_tokens` and `allowed_tokens`."
    )
    max_stored_responses_mib: Mebibytes = Field(
        default=256.0,
        description="MiB of memory for the responses that `/v1/responses` stores, over all keys. "
        "0 stores none.",
    )
    receive_timeout_s: Seconds = Field(
        default=120.0, gt=0, description="Seconds that a client gets to send its headers, and again its body."
    )
    send_timeout_s: Seconds = Field(
        default=60.0, gt=0, description="Seconds that a client may leave a reply unread before it is cut off."
    )
    image_fetch_timeout_s: Seconds = Field(
        default=30.0, gt=0, description="Seconds in which all the image URLs of a request must be downloaded."
    )
    max_queued_requests: Count = Field(
        default=2048,
        description="Requests that may queue for one model, beyond those running. Further ones get 429, "
        "unless their key has less than an equal share of the queue.",
    )
    max_queued_tokens: Count = Field(
        default=2**26,
        description="Prompt tokens in one model's unfinished requests, at least 1,024 for each choice. "
        "Further requests get 429, unless their key has less than an equal share.",
    )
    max_wait_s: Seconds = Field(
        default=600.0, gt=0, description="Seconds that a request waits for its model to load, before a 503."
    )
    drain_timeout_s: Seconds = Field(
        default=300.0, description="Seconds that running requests get to finish when their model is replaced."
    )
    shutdown_timeout_s: Seconds = Field(
        default=25.0, description="Seconds that running requests get to finish after SIGTERM or Ctrl-C."
    )
