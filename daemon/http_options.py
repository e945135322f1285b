"""The part of the config that the HTTP layer acts on."""

from daemon.config.schema import Config
from endpoints.options import HttpOptions


def http_options(config: Config) -> HttpOptions:
    return HttpOptions(
        log_prompt=config.logging.log_prompt,
        log_generation_params=config.logging.log_generation_params,
        log_requests=config.logging.log_requests,
        log_chat_requests=config.logging.log_chat_completion_requests,
        send_tracebacks=config.network.send_tracebacks,
        serves_kobold="kobold" in config.network.api_servers,
        allows_streams=not config.developer.disable_request_streaming,
        sse_ping_interval_s=config.network.sse_ping_interval,
        host=config.network.host,
        allowed_origins=config.network.allowed_origins,
        limits=config.limits,
    )
