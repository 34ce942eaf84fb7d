# CUDA 13 needs driver 580 or later. For older drivers and cards:
#   --build-arg BASE=pytorch/pytorch:2.14.1-cuda12.6-cudnn9-runtime
ARG BASE=pytorch/pytorch:2.14.1-cuda13.0-cudnn9-runtime
FROM ${BASE}

# The caches are under /cache and open to all, so that any --user can run the image.
ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 \
    HOME=/tmp USER=segtrain XDG_CACHE_HOME=/cache

WORKDIR /opt/segtrain
COPY requirements-docker.txt ./
RUN pip install -r requirements-docker.txt

COPY pyproject.toml README.md ./
COPY conf conf
COPY data/sample data/sample
COPY segtrain segtrain
RUN pip install --no-deps .

# --build-arg WEIGHTS=coco (or imagenet) bakes them in, for servers without a network.
# They then lie under /baked, since a volume at /cache would hide them.
ARG WEIGHTS=""
ENV TORCH_HOME=${WEIGHTS:+/baked}/cache/torch HF_HOME=${WEIGHTS:+/baked}/cache/huggingface
RUN mkdir -p /baked /cache /work/runs \
    && if [ -n "$WEIGHTS" ]; then segtrain download "model.weights=$WEIGHTS"; fi \
    && rm -rf /tmp/.[!.]* /tmp/* \
    && chmod -R a+rwX /baked /cache /work

USER 1000:1000
WORKDIR /work
VOLUME ["/cache", "/work/runs"]
EXPOSE 6006
# The exec form makes segtrain the process that `docker stop` signals.
ENTRYPOINT ["segtrain"]
# Settings alone train; a command such as `predict` may come before them.
CMD ["train"]
