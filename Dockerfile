# finback and SGLang's router. torch's wheels bring CUDA, and NVIDIA's container runtime brings the driver.
#   docker build -t finback .
#   docker build -t finback --build-arg TORCH=2.14.1 --build-arg EXTRAS=blackwell,fleet,tracing .
FROM python:3.12-slim-bookworm

# Kernels are compiled at start-up, which needs the compiler. The libraries are for RDMA and Mooncake.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ ibverbs-providers libcurl4 libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/*

# The largest layer comes first, so that a change of the source does not repeat it.
ARG TORCH=2.11.0
RUN pip install --no-cache-dir "torch==${TORCH}" sglang-router==0.3.2

ARG EXTRAS=fleet,tracing
COPY pyproject.toml README.md LICENSE /src/
COPY python /src/python
COPY sgl_kernel /src/sgl_kernel
RUN pip install --no-cache-dir "/src[${EXTRAS}]" "torch==${TORCH}" && finback --version

# Compiled kernels, downloaded models and the weights' digests go under the home folder. Mount a volume there.
RUN useradd --create-home --uid 1000 finback
USER 1000
WORKDIR /home/finback
ENV HOME=/home/finback \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

EXPOSE 30000
ENTRYPOINT ["finback"]
CMD ["serve", "--help"]
