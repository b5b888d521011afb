# For a GPU, as it stands: PyTorch's wheels bring CUDA, so the host needs only a driver and the container toolkit.
# For a smaller, CPU-only image, set TORCH_INDEX_URL to the CPU index that pytorch.org gives.
# EXTRAS=replicas installs Ray, which has no build for Python 3.15.
FROM python:3.14-slim AS build
ARG TORCH_INDEX_URL=""
RUN python -m venv /opt/trunkline
ENV PATH=/opt/trunkline/bin:$PATH
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY trunkline trunkline
ARG EXTRAS=""
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.14-slim
# Triton builds a small launcher with the C compiler when it first runs on a GPU.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 trunkline \
    && install --directory --owner trunkline /home/trunkline/.cache
COPY --from=build /opt/trunkline /opt/trunkline
USER 10001
WORKDIR /home/trunkline
# The address is not loopback, so the server will not start without TRUNKLINE_API_KEY.
ENV PATH=/opt/trunkline/bin:$PATH \
    HOME=/home/trunkline \
    NUMBA_CACHE_DIR=/home/trunkline/.cache/numba \
    TRITON_CACHE_DIR=/home/trunkline/.cache/triton \
    TRUNKLINE_HOST=0.0.0.0 \
    TRUNKLINE_PORT=8000
# Weights and compiled kernels.
VOLUME /home/trunkline/.cache
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=5s --start-period=15m \
    CMD ["python", "-c", "import os, urllib.request; urllib.request.urlopen(f'http://127.0.0.1:{os.environ[\"TRUNKLINE_PORT\"]}/health')"]
ENTRYPOINT ["trunkline"]
CMD ["serve"]
