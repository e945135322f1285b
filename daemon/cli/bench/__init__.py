"""`gpuloom bench`: a load generator that times any OpenAI-compatible server over HTTP."""
