# docker build -t stoker:0.2.0 .
# docker build -t stoker:0.2.0-gpu --build-arg BASE=nvidia/cuda:13.0.0-base-ubuntu24.04 .
ARG BASE=python:3.12-slim
FROM ${BASE}

# NVIDIA's images have no Python.
RUN if ! python3 -c "import ensurepip" 2>/dev/null; then \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates python3 python3-venv \
        && rm -rf /var/lib/apt/lists/*; \
    fi \
    && python3 -m venv /opt/stoker
ENV PATH=/opt/stoker/bin:$PATH

# A CUDA base sets CUDA_VERSION and gets pip's default torch, which is built for CUDA. Any other gets the CPU build.
ARG TORCH="torch torchvision"
ARG TORCH_INDEX=""
RUN if [ -z "$TORCH_INDEX$CUDA_VERSION" ]; then TORCH_INDEX=https://download.pytorch.org/whl/cpu; fi \
    && if [ -n "$TORCH" ]; then pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} $TORCH; fi

# What handlers import besides torch, such as "transformers timm".
ARG PACKAGES=""
ARG EXTRAS=otel,s3
COPY pyproject.toml README.md LICENSE /usr/src/stoker/
COPY src /usr/src/stoker/src
RUN pip install --no-cache-dir "/usr/src/stoker[${EXTRAS}]" $PACKAGES

# The folder is open to group 0 as well, for platforms that choose the user themselves.
RUN groupadd --gid 10001 stoker \
    && useradd --uid 10001 --gid 10001 --create-home stoker \
    && install -d -o 10001 -g 0 -m 0770 /var/lib/stoker
# A number, because Kubernetes cannot check runAsNonRoot against a name.
USER 10001:10001
WORKDIR /var/lib/stoker

EXPOSE 8080 8081 8082
ENTRYPOINT ["stoker"]
CMD ["serve", "/models", "--host", "0.0.0.0"]
