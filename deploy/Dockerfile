# Build from the repository root: docker build -f deploy/Dockerfile -t dragoman:0.1.0 .

# Any glibc image with a shell, and Python 3.14 with venv.
ARG BASE=python:3.14-slim-bookworm

FROM ${BASE} AS wheel
# "false" excludes the built-in models, whose weights are for non-commercial use only.
ARG BUILT_IN_MODELS=true
WORKDIR /source
COPY . .
RUN case "$BUILT_IN_MODELS" in \
        true) ;; \
        false) rm -r zoo/dragoman/models/*/ ;; \
        *) echo "BUILT_IN_MODELS must be true or false" >&2; exit 1 ;; \
    esac \
    && python3 -m venv /builder \
    && /builder/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /wheel . \
    && sha256sum /wheel/*.whl > /wheel.sha256

FROM ${BASE} AS runtime
LABEL org.opencontainers.image.title="Dragoman" \
    org.opencontainers.image.description="Neural translation over gRPC"
RUN python3 -m venv /opt/dragoman
COPY pyproject.toml requirements.lock deploy/image/ /opt/dragoman/image/
# On 0.0.0.0, the server starts only if authentication is configured or explicitly disabled.
ENV PATH=/opt/dragoman/bin:$PATH \
    HOME=/tmp \
    DRAGOMAN_CACHE=/tmp/dragoman \
    DRAGOMAN_HOST=0.0.0.0 \
    DRAGOMAN_HEALTH_PORT=50052
EXPOSE 50051 50052 9464
HEALTHCHECK --interval=10s --timeout=10s --start-period=180s \
    CMD dragoman health --server "127.0.0.1:$DRAGOMAN_HEALTH_PORT"
ENTRYPOINT ["sh", "/opt/dragoman/image/start.sh"]
CMD ["serve"]

# The CUDA libraries are installed as wheels. The container runtime provides the driver.
FROM runtime AS gpu
RUN python /opt/dragoman/image/install_dependencies.py gpu
# buildah's cache key ignores bind mounts. This checksum invalidates the layer for a new wheel.
COPY --from=wheel /wheel.sha256 /opt/dragoman/image/
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    sh /opt/dragoman/image/install_dragoman.sh /wheel/*.whl
ENV DRAGOMAN_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532

# The last stage is the default target.
FROM runtime AS cpu
RUN python /opt/dragoman/image/install_dependencies.py cpu
COPY --from=wheel /wheel.sha256 /opt/dragoman/image/
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    sh /opt/dragoman/image/install_dragoman.sh /wheel/*.whl
USER 65532:65532
