GET /v1/model (nothing loaded):
  HTTP: [503 application/json]
  error: [code/null, message/text, param/null, type=server_error]
  top level: [detail/text, error/object]
POST /v1/chat/completions (no template):
  HTTP: [400 application/json]
  error: [code=no_chat_template, message/text, param=messages, type=invalid_request_error]
  top level: [detail/text, error/object]
POST /v1/config/reload:
  HTTP: [200 application/json]
  top level: [restart_needed/list, warnings/list]
POST /v1/download:
  HTTP: [200 application/json]
  top level: [download_path/text, warnings/list]
POST /v1/lora/load:
  HTTP: [200 application/json]
  reasons: [absent/text]
  top level: [failure/list, reasons/object, success/list]
POST /v1/lora/unload:
  HTTP: [200 application/json]
POST /v1/model/embedding/load:
  HTTP: [200 application/json]
  top level: [model_type=embedding_model, module/number, modules/number, status=finished]
POST /v1/model/embedding/unload:
  HTTP: [200 application/json]
POST /v1/model/load:
  HTTP: [200 text/event-stream]
  top level: [model_type=draft, model_type=model, module/number, modules/number, status=finished]
POST /v1/model/load (with progress):
  HTTP: [200 text/event-stream]
  top level: [model_type=draft, model_type=model, module/number, modules/number, status=finished, status=processing,
    warnings/list]
POST /v1/model/unload:
  HTTP: [200 application/json]
POST /v1/sampling/override/switch:
  HTTP: [200 application/json]
POST /v1/sampling/override/unload:
  HTTP: [200 application/json]
POST /v1/template/switch:
  HTTP: [200 application/json]
POST /v1/template/unload:
  HTTP: [200 application/json]
