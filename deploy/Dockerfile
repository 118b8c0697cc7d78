# From the repository's root:
#   docker build -f deploy/Dockerfile -t memetag:cpu .
#   docker build -f deploy/Dockerfile -t memetag:cuda --target cuda .
ARG BASE=python:3.11-slim-bookworm


FROM ${BASE} AS source
WORKDIR /src
COPY . .
RUN python -m venv /tmp/tools \
    && /tmp/tools/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /wheels . \
    && python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; extras = p["optional-dependencies"]; print(*p["dependencies"], *extras["msk"], *extras["schema-registry"], sep="\n")' >requirements.txt


FROM ${BASE} AS installed
# An index of CPU-only torch wheels. Without one, torch brings CUDA's libraries: several GB.
ARG TORCH_INDEX=""
ENV PATH=/opt/memetag/bin:$PATH \
    HF_HOME=/var/cache/huggingface \
    MEMETAG_CACHE_DIR=/var/cache/memetag
# The dependencies are a layer of their own, which a change to the code leaves cached.
COPY --from=source /src/requirements.txt /src/constraints.txt /opt/install/
RUN python -m venv /opt/memetag \
    && if [ -n "$TORCH_INDEX" ]; then \
        pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX" \
            --constraint /opt/install/constraints.txt torch torchvision; \
    fi \
    && pip install --no-cache-dir --constraint /opt/install/constraints.txt \
        --requirement /opt/install/requirements.txt
COPY --from=source /wheels /opt/install/
# A new volume takes its owner from the folder that it is mounted on.
RUN pip install --no-cache-dir --no-deps /opt/install/*.whl \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp memetag \
    && install -d -o memetag -g memetag /var/cache/memetag /var/cache/huggingface \
        /var/lib/memetag/registry
USER 10001:10001


FROM installed AS weights
# Encoders besides the default bundle's, with spaces between: those that your own bundles name.
ARG ENCODERS=""
COPY deploy/fetch_models.py /opt/install/
RUN python /opt/install/fetch_models.py $ENCODERS


FROM installed AS runtime
COPY --from=weights --chown=10001:10001 /var/cache/memetag /var/cache/memetag
ENV HF_HUB_OFFLINE=1 \
    MEMETAG_METRICS_HOST=0.0.0.0
EXPOSE 9464
ENTRYPOINT ["memetag"]
CMD ["worker"]


# A GPU runs the original weights. torch has CUDA's libraries, and the container runtime the driver.
FROM runtime AS cuda
COPY --from=weights --chown=10001:10001 /var/cache/huggingface /var/cache/huggingface
# Not auto: a worker that has lost its card should fail, and not crawl on a CPU.
ENV MEMETAG_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility


FROM runtime AS cpu
ENV MEMETAG_DEVICE=cpu
