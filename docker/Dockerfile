# From the repository's root:
#   docker build -f docker/Dockerfile -t omnimask .
#   docker build -f docker/Dockerfile -t omnimask:cpu --build-arg DEVICE=cpu .

# Any Debian or Ubuntu: uv downloads Python, and PyTorch's wheels bring their own CUDA libraries.
ARG BASE=docker.io/library/debian:trixie-slim

FROM ${BASE} AS system
# Triton compiles its launchers at run time, with gcc and the headers in /opt/python.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates gcc libc6-dev tini wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home omnimask \
    && install --directory --owner omnimask --group omnimask /cache
ENV PATH=/opt/omnimask/bin:$PATH

FROM system AS build
# The distribution's Python only installs uv, and does not reach the final image.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv
ARG DEVICE=cuda
# An HTML index or a directory that lists PyTorch's CPU wheels.
ARG CPU_WHEELS=https://download.pytorch.org/whl/cpu/torch/
# For mirrors of PyPI and of uv's Python builds. None of these reaches the final image.
ARG PIP_INDEX_URL
ARG PIP_CERT
ARG UV_PYTHON_INSTALL_MIRROR
ARG UV_PYTHON_DOWNLOADS_JSON_URL
ENV PIP_NO_CACHE_DIR=1 \
    UV_PYTHON_INSTALL_DIR=/opt/python \
    UV_MANAGED_PYTHON=1
WORKDIR /source
COPY .python-version constraints.txt ./
RUN python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install -c constraints.txt uv \
    && /opt/uv/bin/uv python install --no-bin --compile-bytecode \
    && "$(/opt/uv/bin/uv python find)" -m venv /opt/omnimask
RUN case "$DEVICE" in \
        cuda) pip install -c constraints.txt torch ;; \
        cpu) pip install -c constraints.txt --no-deps --no-index --find-links "$CPU_WHEELS" torch ;; \
        *) echo "DEVICE must be cuda or cpu." >&2; exit 1 ;; \
    esac
COPY pyproject.toml README.md ./
COPY omnimask omnimask
# The package's extras, such as ray.
ARG EXTRAS=
RUN pip install -c constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM system
COPY --from=build /opt/python /opt/python
COPY --from=build /opt/omnimask /opt/omnimask
# Some Kubernetes clusters mount the driver at /usr/local/nvidia, and tell the linker nothing.
ENV OMNIMASK_HOST=0.0.0.0 \
    OMNIMASK_PORT=8000 \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# By number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /home/omnimask
VOLUME /cache
EXPOSE 8000
# The first start downloads 17 GB. The first success ends the start period.
HEALTHCHECK --start-period=2h --interval=15s --timeout=5s \
    CMD wget --quiet --no-proxy --tries=1 --output-document=- "http://127.0.0.1:$OMNIMASK_PORT/health" || exit 1
# As process 1, Python would ignore SIGTERM until the model had loaded.
ENTRYPOINT ["tini", "-s", "--", "omnimask"]
CMD ["serve"]
