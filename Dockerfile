# PyTorch's wheels bring the CUDA libraries, and the NVIDIA Container Toolkit brings the driver.
FROM python:3.12-slim-bookworm

ARG USER_ID=1000
# Triton compiles a small C launcher for its kernels at run time. USER_ID may be one that exists, such as 0.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --non-unique --uid "$USER_ID" --create-home --home-dir /var/lib/gpuloom gpuloom

# pypi: CUDA 13, for driver 580 and later. cu126: CUDA 12, for older drivers. cpu: no GPU.
ARG TORCH_BUILD=pypi
ARG PIP_NO_CACHE_DIR=1
# torch has a layer of its own, so that a change to gpuloom does not download it again.
COPY scripts/install.py /usr/src/gpuloom/scripts/
RUN python3 /usr/src/gpuloom/scripts/install.py --torch-only --venv /opt/gpuloom

COPY pyproject.toml README.md LICENSE /usr/src/gpuloom/
COPY loaders /usr/src/gpuloom/loaders
COPY backends /usr/src/gpuloom/backends
COPY endpoints /usr/src/gpuloom/endpoints
COPY daemon /usr/src/gpuloom/daemon
RUN /opt/gpuloom/bin/pip install '/usr/src/gpuloom[embeddings,vision]'

# GKE has no Container Toolkit. It mounts the driver under /usr/local/nvidia.
ENV PATH=/opt/gpuloom/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    GPULOOM_NETWORK_API_TOKENS_FILE=/var/lib/gpuloom/api_tokens.yml \
    TRITON_CACHE_DIR=/var/lib/gpuloom/triton \
    TIKTOKEN_CACHE_DIR=/var/lib/gpuloom/tiktoken \
    HF_HOME=/var/lib/gpuloom/huggingface

USER gpuloom
WORKDIR /config
VOLUME /var/lib/gpuloom
EXPOSE 5000

HEALTHCHECK --interval=15s --timeout=10s --start-period=60s \
    CMD ["python3", "-I", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 5000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]

# Flags win over network.host and network.port, so the published port works whatever the file names.
ENTRYPOINT ["gpuloom"]
CMD ["serve", "--config", "/config/config.yml", "--host", "0.0.0.0", "--port", "5000"]
