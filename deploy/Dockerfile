# From the repository's root:
#   docker build -f deploy/Dockerfile -t memetag:cpu .
#   docker build -f deploy/Dockerfile -t memetag:train --target train .
#   docker build -f deploy/Dockerfile -t memetag:cuda --target cuda .
ARG BASE=python:3.11-slim-bookworm


FROM ${BASE} AS source
WORKDIR /src
COPY . .
RUN python -m venv /tmp/tools \
    && /tmp/tools/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /wheels . \
    && python deploy/requirements.py cpu >cpu.txt \
    && python deploy/requirements.py >all.txt


# The dependencies are layers of their own, which a change to the code leaves cached.
FROM ${BASE} AS libraries
ENV PATH=/opt/memetag/bin:$PATH \
    HF_HOME=/var/cache/huggingface \
    HF_HUB_OFFLINE=1 \
    MEMETAG_CACHE_DIR=/var/cache/memetag \
    MEMETAG_DEVICE=cpu \
    MEMETAG_METRICS_HOST=0.0.0.0
COPY --from=source /src/cpu.txt /src/constraints.txt /opt/install/
# A new volume takes its owner from the folder that it is mounted on.
RUN python -m venv /opt/memetag \
    && pip install --no-cache-dir --constraint /opt/install/constraints.txt \
        --requirement /opt/install/cpu.txt \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp memetag \
    && install -d -o memetag -g memetag /var/cache/memetag /var/cache/huggingface \
        /var/lib/memetag/registry
EXPOSE 9464
ENTRYPOINT ["memetag"]
CMD ["worker"]


FROM libraries AS with-torch
# An index of CPU-only torch wheels. Without one, torch brings CUDA's libraries: several GB.
ARG TORCH_INDEX=""
COPY --from=source /src/all.txt /opt/install/
RUN if [ -n "$TORCH_INDEX" ]; then \
        pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX" \
            --constraint /opt/install/constraints.txt torch torchvision; \
    fi \
    && pip install --no-cache-dir --constraint /opt/install/constraints.txt \
        --requirement /opt/install/all.txt
COPY --from=source /wheels /opt/install/
RUN pip install --no-cache-dir --no-deps /opt/install/*.whl
USER 10001:10001


FROM with-torch AS weights
# Encoders besides the default bundle's, with spaces between: those that your own bundles name.
ARG ENCODERS=""
COPY deploy/fetch_models.py /opt/install/
RUN HF_HUB_OFFLINE=0 python /opt/install/fetch_models.py $ENCODERS


FROM with-torch AS train
COPY --from=weights --chown=10001:10001 /var/cache/memetag /var/cache/memetag


# A GPU runs the original weights. torch has CUDA's libraries, and the container runtime the driver.
FROM train AS cuda
COPY --from=weights --chown=10001:10001 /var/cache/huggingface /var/cache/huggingface
# Not auto: a worker that has lost its card should fail, and not crawl on a CPU.
# GKE mounts the driver at /usr/local/nvidia, and does not tell the loader.
ENV MEMETAG_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64


# No torch: it runs the converted models.
FROM libraries AS cpu
COPY --from=source /wheels /opt/install/
RUN pip install --no-cache-dir --no-deps /opt/install/*.whl
USER 10001:10001
COPY --from=weights --chown=10001:10001 /var/cache/memetag /var/cache/memetag
