# From the repository's root:
#   docker build -f deploy/Dockerfile -t swarm-node:cuda .
#   docker build -f deploy/Dockerfile -t swarm-node:cuda12 --build-arg FLAVOUR=cuda12 .
#   docker build -f deploy/Dockerfile -t swarm-node:cpu --build-arg FLAVOUR=cpu .
# torch's wheels bring CUDA with them, so all flavours have the same base.
ARG BASE=python:3.11-slim-bookworm
FROM $BASE AS base

FROM base AS build
ARG FLAVOUR=cuda
# For a builder behind a mirror. None of these reaches the image.
ARG PIP_INDEX_URL PIP_FIND_LINKS PIP_CERT TORCH_CPU_INDEX TORCH_CUDA12_INDEX
COPY deploy/image/install.sh deploy/image/requirements.txt /build/
RUN /build/install.sh dependencies "$FLAVOUR"
COPY pyproject.toml README.md LICENSE /source/
COPY protocol /source/protocol
COPY validator /source/validator
COPY node /source/node
RUN /build/install.sh project /source

FROM base
ARG FLAVOUR=cuda
COPY deploy/image/system.sh deploy/image/entrypoint.sh deploy/image/healthcheck.sh \
    deploy/image/as-user.sh /opt/image/
RUN /opt/image/system.sh "$FLAVOUR"
COPY --from=build /opt/swarm-node /opt/swarm-node

ENV PATH=/opt/image/bin:/opt/swarm-node/bin:$PATH \
    HOME=/state \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    SWARM_HTTP_PORT=7576 \
    SWARM_REQUIRE_RUN=true

# No USER: as-user.sh hands a root-owned volume to UID 1000, and then runs the node as that user.
WORKDIR /state
VOLUME /state
EXPOSE 7575
HEALTHCHECK --interval=30s --timeout=10s --start-period=2m CMD ["/opt/image/healthcheck.sh"]
ENTRYPOINT ["tini", "-s", "--", "/opt/image/entrypoint.sh"]
