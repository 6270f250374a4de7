# From the repository's root: docker build -f deploy/Dockerfile --target scheduler|cpu|cuda .

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /opt/phalanx


# A layer that copies one of these lists is rebuilt only when that list changes.
FROM base AS requirements
COPY pyproject.toml constraints.txt deploy/requirements.py ./
RUN python requirements.py


FROM base AS wheel
# Debian removes superseded versions, so a pinned one would soon fail to install.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY LICENSE MANIFEST.in README.md pyproject.toml setup.py ./
# phalanx/ has symbolic links to the other four.
COPY phalanx phalanx
COPY kernels kernels
COPY protos protos
COPY scheduler scheduler
COPY shard shard
RUN pip wheel --no-deps --wheel-dir dist .


FROM base AS runtime
# The base image has no bytecode and our user cannot write any, so each health check would compile its imports.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/* \
    && python -m compileall -q -x '/tests?/' /usr/local/lib \
    && groupadd --gid 10001 phalanx \
    && useradd --uid 10001 --gid 10001 --no-log-init --create-home phalanx \
    && install -d -o 10001 -g 10001 /models /kernels /crashes
ENV HF_HOME=/models \
    PHALANX_KERNEL_CACHE=/kernels \
    TRITON_CACHE_DIR=/kernels/triton \
    PHALANX_CRASH_DIR=/crashes \
    PHALANX_HOST=0.0.0.0 \
    PHALANX_LISTEN=0.0.0.0:50061
ENTRYPOINT ["tini", "--", "phalanx"]


FROM runtime AS scheduler
COPY --from=requirements /opt/phalanx/scheduler.txt ./
RUN pip install -r scheduler.txt
COPY --from=wheel /opt/phalanx/dist dist
RUN pip install --no-deps dist/*.whl
USER 10001:10001
EXPOSE 8000 50051
HEALTHCHECK --interval=5s --timeout=4s --start-period=10m CMD ["phalanx", "health"]
CMD ["scheduler"]


FROM runtime AS cpu
# PyPI's torch brings gigabytes of CUDA.
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
COPY --from=requirements /opt/phalanx/torch.txt ./
RUN pip install --no-deps --index-url "$TORCH_CPU_INDEX" -r torch.txt
COPY --from=requirements /opt/phalanx/cpu.txt ./
RUN pip install -r cpu.txt
COPY --from=wheel /opt/phalanx/dist dist
# A wheel is built even if its kernels fail to compile.
RUN pip install --no-deps dist/*.whl && python -c "import phalanx.kernels.cpu._native"
USER 10001:10001
EXPOSE 8000 50051 50061
# The first port is that of `serve`, and the second that of `shard`.
HEALTHCHECK --interval=5s --timeout=4s --start-period=10m \
    CMD ["sh", "-c", "phalanx health || phalanx health --address 127.0.0.1:50061"]
CMD ["shard"]


# torch's wheels bring CUDA, NCCL and Triton, and the container runtime brings the driver.
FROM runtime AS cuda
# Triton compiles its launchers at run time. Python's headers are in the base image.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY --from=requirements /opt/phalanx/torch.txt ./
RUN pip install -r torch.txt
COPY --from=requirements /opt/phalanx/cuda.txt ./
RUN pip install -r cuda.txt
COPY --from=wheel /opt/phalanx/dist dist
RUN pip install --no-deps dist/*.whl
# Some clusters mount the driver there, and do not tell the loader.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
EXPOSE 8000 50051 50061
HEALTHCHECK --interval=5s --timeout=4s --start-period=10m \
    CMD ["sh", "-c", "phalanx health || phalanx health --address 127.0.0.1:50061"]
CMD ["shard"]
